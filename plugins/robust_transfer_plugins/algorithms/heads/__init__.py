"""What heads on the target's rows say about the sources."""
