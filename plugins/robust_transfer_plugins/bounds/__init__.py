"""Built-in bounds."""
