"""`egopipe evaluate`."""

from egopipe.cli.options import Assignments, ConfigFiles, Results, Run, Threads, load_for_run
from egopipe.cli.runs import OtherDataset


def evaluate(
    run: Run,
    dataset: OtherDataset = None,
    threads: Threads = None,
    config: ConfigFiles = None,
    assignments: Assignments = None,
    results: Results = None,
) -> None:
    """Measure a run's action error on held-out episodes, beside two baselines."""
    loaded = load_for_run(config, assignments, results, run, dataset)
    from egopipe.stages.evaluate import evaluate as evaluate_run

    evaluate_run(loaded, run, threads=threads)
