"""The input schema of a model, and the types that the client and the service share."""
