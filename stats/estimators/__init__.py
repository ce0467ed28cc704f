"""One module for each statistic, and the numerics that they share."""
