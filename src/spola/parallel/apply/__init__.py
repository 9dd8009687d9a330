"""Changes a model's forward pass as its plan says."""
