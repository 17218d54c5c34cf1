"""Running the convert stage in this process."""

import json

import pytest

from egopipe.base.errors import InputError
from egopipe.config.loading import load_config
from egopipe.stages.convert.run import convert_dataset, refuse_wrong_data
from egopipe.stages.table import open_dag


def dag_for(source, results, settings=None, threads=None):
    """Open a DAG with one dataset, `d`. `settings` are dotted keys under it."""
    values = {"source": str(source), **(settings or {})}
    assignments = [f"datasets.d.{key}={json.dumps(value)}" for key, value in values.items()]
    loaded = load_config([], [f"results={json.dumps(str(results))}", *assignments])
    return open_dag(loaded, threads)


def convert(source, settings=None, results=None, threads=2):
    with dag_for(source, results or source.parent / "results", settings, threads) as dag:
        return convert_dataset(dag, "d")


def refusal_of(source, settings=None):
    with pytest.raises(InputError) as caught:
        convert(source, settings)
    return str(caught.value)


def stop_of(source, settings=None):
    """Return the message with which training would refuse this source, or "" if it would not."""
    with dag_for(source, source.parent / "results", settings, 2) as dag:
        convert_dataset(dag, "d")
        try:
            refuse_wrong_data(dag, "d")
        except InputError as error:
            return str(error)
    return ""


def warnings_of(store):
    return "\n".join(store.manifest.about["warnings"])
