"""One module per file format. `registry` lists them in detection order."""
