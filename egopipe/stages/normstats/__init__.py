"""The `normstats` stage: computes a dataset's normalization statistics, and prints them."""
