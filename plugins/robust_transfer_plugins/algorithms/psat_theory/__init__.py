"""The second paper's bounds on PSAT, and the quantities that they read."""
