"""Estimates, intervals, tests and corrections for clustered data, on NumPy arrays."""
