"""The `sweep` stage: a grid of overrides of one run, trained and compared in one table."""
