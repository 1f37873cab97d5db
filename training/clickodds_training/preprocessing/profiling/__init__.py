"""Column type inference from sketches of a whole log."""
