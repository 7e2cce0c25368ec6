"""Estimators of what the theorems take as given. They need no run, only models and tasks.

Each returns an `Estimate`: a value, a 95% interval for its sampling noise, and the way it errs.
"""
