"""Carrying out a job: training, tracking, baselines and resuming."""
