"""The interface that a model implements, the parts that models share, and one folder for each model."""
