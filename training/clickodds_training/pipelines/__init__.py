"""End-to-end workflows: training, model comparison and the iPinYou benchmark table."""
