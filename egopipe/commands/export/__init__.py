"""The `export` command: a trained model as a folder that another library loads."""
