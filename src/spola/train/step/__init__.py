"""One step of training, and evaluation."""
