"""How a model is fed and read: what states its recipe, the file that keeps one, and the trial."""
