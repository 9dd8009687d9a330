"""Routers' choices: kept for activation checkpointing, and recorded and replayed for reinforcement learning."""
