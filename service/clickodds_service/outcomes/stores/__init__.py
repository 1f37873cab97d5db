"""The streams that connect the workers, the join and the learner."""
