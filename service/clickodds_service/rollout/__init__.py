"""Publishing versions, updating rollouts and reconciling workers with them."""
