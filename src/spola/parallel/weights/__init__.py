"""Gives each rank the values of its own part of a model."""
