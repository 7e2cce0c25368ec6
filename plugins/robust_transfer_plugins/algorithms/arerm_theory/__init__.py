"""The bounds on A-RERM, and the quantities that they read."""
