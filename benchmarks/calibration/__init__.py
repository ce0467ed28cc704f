"""Error rates and power of the default methods, on simulated studies whose truth is known."""
