"""Model architectures, their trainable state, and ensembles."""
