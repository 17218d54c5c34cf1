"""Figures, HTML pages and terminal summaries."""
