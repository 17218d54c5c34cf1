"""The commands that have no step in the DAG."""
