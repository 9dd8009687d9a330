"""Runs a model whose blocks are cut into stages, each on ranks of its own."""
