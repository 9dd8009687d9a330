"""From settings to batches."""
