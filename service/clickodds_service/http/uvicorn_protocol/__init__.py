"""All code that depends on uvicorn's internals. Review it when upgrading uvicorn."""
