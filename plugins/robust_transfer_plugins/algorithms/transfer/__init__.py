"""What the algorithms for hypothesis transfer share."""
