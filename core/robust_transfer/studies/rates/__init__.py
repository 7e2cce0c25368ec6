"""Studies that measure how an error falls with one quantity, beside theory's rate."""
