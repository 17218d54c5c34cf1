"""Exact statistics in bounded memory. Importing `summarize` imports JAX; `samples` does not."""
