"""The readers: a folder for each format, and the modules that several of them share."""
