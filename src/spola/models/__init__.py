"""What Spola knows of a model, in any layout: its expert layers, LoRA, and its files."""
