"""The PAC-Bayes guarantees, and the quantities that they read."""
