"""Files and arrays as people have them, turned into a model's inputs and class names."""
