"""The contract suite behind `plugins check`, and the starting points behind `plugins new`."""
