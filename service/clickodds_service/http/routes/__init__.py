"""Route handlers and their OpenAPI descriptions."""
