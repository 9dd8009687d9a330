"""Models whose frozen weights stay quantised: as the Hub has them, or by Spola's own rounding."""
