"""The parts of `branch_and_bound`."""
