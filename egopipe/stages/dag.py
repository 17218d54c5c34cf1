from egopipe.stages.table import open_dag as Dag  # noqa: F401
