"""Decides how a model is cut. Pure: it needs no processes, and the model may be on the meta device."""
