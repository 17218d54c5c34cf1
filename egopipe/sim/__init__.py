"""Simulators, and the worker processes that run them. Nothing here imports torch."""
