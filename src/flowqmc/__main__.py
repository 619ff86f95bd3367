"""`python -m flowqmc`, the same as the `flowqmc` command."""

from flowqmc.cli import main

main()
