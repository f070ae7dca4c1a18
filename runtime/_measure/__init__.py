"""Timing a model, and the conditions that the timing depends on."""
