"""Runs a rank's part of a plan."""
