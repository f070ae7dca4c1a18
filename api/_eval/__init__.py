"""Accuracy on labelled data: the verbs `evaluate` and `recipe`, and the scoring beneath them."""
