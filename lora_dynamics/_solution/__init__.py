"""The public entry points that run an experiment, and their results."""
