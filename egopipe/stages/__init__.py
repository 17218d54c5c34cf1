"""One folder for each stage, the table of stages, and the bridge to Snakemake."""
