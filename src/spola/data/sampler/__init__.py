"""The order of samples, as a function of the seed and the position."""
