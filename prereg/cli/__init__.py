"""The command line, and results as people read them in a terminal."""
