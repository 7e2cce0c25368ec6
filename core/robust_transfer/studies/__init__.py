"""Many runs at once: grids of them, on local workers or on Slurm."""
