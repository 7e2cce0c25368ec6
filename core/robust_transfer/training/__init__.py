"""The one training loop, and the `fit` that algorithms call."""
