"""The bounds on PSAT, and the quantities that they read."""
