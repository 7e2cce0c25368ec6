"""The parts of `distill`: its teachers, and the rows that they label."""
