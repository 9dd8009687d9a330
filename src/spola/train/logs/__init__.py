"""What a run writes and shows of each step."""
