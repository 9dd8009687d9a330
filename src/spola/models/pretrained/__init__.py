"""Reads a transformers model's files, from a folder or the Hub."""
