"""Bounds and rates as pure functions of numbers, kept apart from training and tracking."""
