"""The live learner, which turns the joined stream into delta versions."""
