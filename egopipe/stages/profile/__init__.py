"""The `profile` stage: measures where a training step spends its time."""
