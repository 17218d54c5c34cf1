"""Exact moments and quantiles of states and action chunks, computed with JAX."""
