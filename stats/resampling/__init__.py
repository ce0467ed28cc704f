"""Random draws, bootstraps, permutations and their kernels."""
