"""From settings to the model to train."""
