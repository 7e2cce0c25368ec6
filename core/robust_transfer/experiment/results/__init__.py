"""From a trained model to a result: errors, the bracket, bounds and pictures."""
