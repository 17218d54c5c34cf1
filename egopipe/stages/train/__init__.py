"""The `train` stage: the training loop as a step of the DAG, on one rank or several."""
