"""Sweeps: a grid of cells, the runners that time them, and the file that remembers them."""
