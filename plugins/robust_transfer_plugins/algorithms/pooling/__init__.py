"""The parts of the algorithm `pooled`."""
