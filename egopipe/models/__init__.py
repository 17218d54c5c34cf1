"""The interface of a model, the registry, and one folder for each model."""
