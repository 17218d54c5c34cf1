"""Running the convert stage in this process."""

import json

import pytest

from egopipe.base.errors import InputError
from egopipe.config.loading import load_config
from egopipe.stages.convert.run import ensure_store
from egopipe.stages.project import Plan


def plan_for(source, results, settings=None):
    """`settings` are dotted keys under the dataset, which is named `d`."""
    values = {"source": str(source), **(settings or {})}
    assignments = [f"datasets.d.{key}={json.dumps(value)}" for key, value in values.items()]
    loaded = load_config([], [f"results={json.dumps(str(results))}", *assignments])
    return Plan(loaded.config, loaded.layout)


def convert(source, settings=None, results=None, threads=2):
    with plan_for(source, results or source.parent / "results", settings) as plan:
        return ensure_store(plan, "d", threads=threads, repair=True)


def refusal_of(source, settings=None):
    with pytest.raises(InputError) as caught:
        convert(source, settings)
    return str(caught.value)


def warnings_of(store):
    return "\n".join(store.manifest.about["warnings"])
