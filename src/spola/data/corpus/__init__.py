"""Tokenised data as samples."""
