"""The build engine: the DAG, its steps, and their receipts and history. It imports no stage."""
