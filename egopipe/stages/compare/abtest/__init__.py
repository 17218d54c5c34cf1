"""The `abtest` stage: two variants of a run, trained with several seeds, and a verdict on the second."""
