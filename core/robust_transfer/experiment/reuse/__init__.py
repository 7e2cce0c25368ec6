"""Using a stored model again: loading, predicting and evaluating."""
