"""Frozen weights that stay 4-bit or 8-bit codes, and are widened a little at a time as they are used."""
