"""The typed config, and the one loader that serves the CLI and the Snakefile."""
