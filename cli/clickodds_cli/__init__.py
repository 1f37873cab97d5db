"""The `clickodds` command-line interface."""
