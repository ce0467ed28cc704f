"""The marker-leakage task and its training data."""
