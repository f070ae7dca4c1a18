"""Quantising: candidates from each runtime's own quantiser, with the board as the judge."""
