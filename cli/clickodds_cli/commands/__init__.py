"""One module per command. Each defers its slow imports until the command runs."""
