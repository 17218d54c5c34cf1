"""Recordings in any format, the store that they are converted into, and the loaders that read it."""
