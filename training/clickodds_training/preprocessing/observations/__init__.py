"""Makes the rows of a spilled log independent observations that no earlier version has learned."""
