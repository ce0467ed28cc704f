"""Plain data: grids, items and requests."""
