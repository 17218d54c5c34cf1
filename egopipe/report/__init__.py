"""Plots, HTML pages and terminal summaries."""
