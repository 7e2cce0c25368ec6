"""Stage 2: a linear head on a frozen representation, and what it says about the sources."""
