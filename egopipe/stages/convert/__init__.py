"""The `convert` stage: checks a source, encodes its frames into a store, and writes the dataset's report."""
