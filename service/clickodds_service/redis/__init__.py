"""Redis access: connections, the storage layout of published versions, and the row cache."""
