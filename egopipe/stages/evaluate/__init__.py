"""A policy's action error on held-out episodes, in the units of the recordings."""
