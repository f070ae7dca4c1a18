"""What a model's outputs mean: classes, boxes, or only numbers."""
