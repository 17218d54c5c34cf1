"""Today's code gives the fingerprints that the release gave, so an upgrade computes nothing again.

`fingerprints.json` is what the released code prints for `fingerprints.yaml`. It never follows today's code.
"""

import json
import shutil

from tests.release.versions import HERE

INPUTS = ("recordings.hdf5", "weights.safetensors", "norm_stats.json", "model.ckpt", "rollouts.csv")


def todays_fingerprints():
    """Returns them by step, for the project in the working folder. Only this function knows the internals."""
    from egopipe.config.loading import load_config
    from egopipe.stages.dag import Dag

    steps = Dag(load_config()).all_steps()
    return {step.label: step.recipe.fingerprint for step in steps}


def released_fingerprints(released, project):
    """Also leaves the receipts of finished steps in `project`."""
    for folder in ("config", "inputs"):
        (project / folder).mkdir()
    shutil.copy(HERE / "fingerprints.yaml", project / "config/config.yaml")
    for name in INPUTS:
        (project / "inputs" / name).write_text(name)
    return released.script("stand_in_results.py", cwd=project)


def test_every_step_keeps_its_released_fingerprint(released, tmp_path, monkeypatch):
    golden = json.loads((HERE / "fingerprints.json").read_bytes())
    assert released_fingerprints(released, tmp_path) == golden, "the goldens must be the release's own"

    monkeypatch.chdir(tmp_path)
    found = todays_fingerprints()
    assert {label: found.get(label) for label in golden} == golden
