"""Changes that the settings make to episodes of any format: selection, slices, resampling, tasks, merging."""
