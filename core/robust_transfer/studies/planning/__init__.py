"""How many labels, or source tasks, a wanted error needs."""
