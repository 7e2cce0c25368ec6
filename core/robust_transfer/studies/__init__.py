"""Many runs at once: sweeps on local workers or on Slurm, and studies of rates."""
