"""Bundle repositories for model directories and Redis, and the local bundle cache."""
