"""Fleet's strategy: its fields and files, and what they ask of Spola. Nothing here needs torch."""
