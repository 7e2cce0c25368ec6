"""Grids of runs, on local workers or on Slurm."""
