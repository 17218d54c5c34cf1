"""Today's code gives the fingerprints that each release gave, so an upgrade computes nothing again.

`fingerprints/RELEASE.json` is what that release's code prints. It never follows today's code.
"""

import json

import yaml

from egopipe.config.loading import load_config
from egopipe.config.yaml_text import parse_yaml
from egopipe.stages.table import open_dag
from tests.release.projects import keep_compact_as_it_was
from tests.release.versions import COMMITS, HERE
from tests.support.projects import Project

INPUTS = (
    "recordings.hdf5",
    "more.hdf5",
    "tasks.csv",
    "weights.safetensors",
    "norm_stats.json",
    "model.ckpt",
    "rollouts.csv",
)


def config_of(release):
    """Return the entries of this release's config and of all earlier ones."""
    names, config = list(COMMITS), {}
    for name in names[: names.index(release.name) + 1]:
        for heading, entries in parse_yaml((HERE / f"fingerprints/{name}.yaml").read_text(), name).items():
            config.setdefault(heading, {}).update(entries)
    return config


def released_fingerprints(release, project):
    """Fill `project` with the release's receipts of finished steps, and return their fingerprints."""
    for folder in ("config", "inputs"):
        (project / folder).mkdir()
    (project / "config/config.yaml").write_text(yaml.safe_dump(config_of(release), sort_keys=False))
    (project / "own_env.py").write_text("# A user's environment, which counts by its content.\n")
    for name in INPUTS:
        (project / "inputs" / name).write_text(name)
    return release.script("stand_in_results.py", release.name, cwd=project)


def test_every_step_keeps_its_released_fingerprint(release, tmp_path, monkeypatch):
    pinned = json.loads((HERE / f"fingerprints/{release.name}.json").read_bytes())
    assert released_fingerprints(release, tmp_path) == pinned, "the pinned values must be the release's own"

    monkeypatch.chdir(tmp_path)
    if "train compact" in pinned:  # its defaults have changed, so it is stale unless the config undoes that
        assert open_dag(load_config()).step("train", "compact").recipe.fingerprint != pinned["train compact"]
        keep_compact_as_it_was(tmp_path / "config/config.yaml")
    if "rollout late" in pinned:  # with real-time chunking, `execute` has another default
        assert open_dag(load_config()).step("rollout", "late").recipe.fingerprint != pinned["rollout late"]
        Project(tmp_path).edit("runs.late.rollout.execute", 8)
    found = {step.label: step.recipe.fingerprint for step in open_dag(load_config()).all_steps()}
    assert {label: found.get(label) for label in pinned} == pinned
