"""The bounds on multi-task representation learning (MTRL), and the quantities that they read."""
