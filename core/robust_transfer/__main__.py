"""`python -m robust_transfer`."""

from robust_transfer.cli import main

main()
