# Snakemake reads this on every call from the project's folder.
rerun-incomplete: true  # safe: an interrupted stage resumes, and a finished one returns at once
