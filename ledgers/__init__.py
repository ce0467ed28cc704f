"""Write once, hash, chain, and read back verified."""
