"""The Lightning callbacks of a gradient stage: the product's own, and its users'."""
