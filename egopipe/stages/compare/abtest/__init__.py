"""What an A/B test measures, and the statistics that judge it."""
