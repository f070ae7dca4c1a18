"""Comparing the outputs of two models, and the timings in two results files."""
