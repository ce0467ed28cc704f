"""`python -m prereg`, which is how torchrun starts it."""

from prereg.cli.main import main

main()
