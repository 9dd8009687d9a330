"""Collective calls: checked, staged, queued, and run within a host or across hosts."""
