"""`python -m wardsum`."""

from wardsum.cli.main import main

main()
