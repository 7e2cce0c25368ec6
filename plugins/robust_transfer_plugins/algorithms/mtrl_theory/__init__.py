"""The first paper's bounds, and the quantities that they read."""
