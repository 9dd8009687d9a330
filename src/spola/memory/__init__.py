"""Tensors as the native core sees them: checked, contiguous, and in reused memory."""
