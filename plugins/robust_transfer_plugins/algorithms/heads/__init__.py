"""Using the source tasks' heads: as a prior for the target's head, and to rank the sources."""
