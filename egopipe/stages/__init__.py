"""One module per command: settings in, artifact out."""
