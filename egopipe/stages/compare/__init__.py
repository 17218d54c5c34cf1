"""The stages that train variants of a run and compare them: A/B tests and sweeps."""
