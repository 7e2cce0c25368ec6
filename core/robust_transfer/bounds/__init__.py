"""The bound hooks: named quantities of a run, and bound plugins evaluated on them."""
