"""The HTTP layer: the FastAPI application, its routes and the web console."""
