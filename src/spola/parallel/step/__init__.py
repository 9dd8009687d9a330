"""From backward to the optimizer's step."""
