"""Finishes every step of the project here with fixed bytes, and prints each step's fingerprint.

The argument names the release. Real stores and models differ between machines, and so would the
fingerprints of the steps that read them.
Only released code runs this file, so its imports must stay as they are when modules move.
"""

import json
import sys

from egopipe.config.loading import load_config

if sys.argv[1] == "0.1":
    from egopipe.plan import Plan
    from egopipe.stages.status import all_steps
    from egopipe.store.manifest import Manifest, write_manifest

    FACTS = {}

    def steps_of(loaded):
        return all_steps(loaded, Plan(loaded.config, loaded.layout), with_arms=True)

    def ensure(step, build):
        return step.ensure(build)

else:
    from egopipe.data.store.manifest import Manifest, write_manifest
    from egopipe.plan import steps as engine
    from egopipe.stages.convert.step import DETECTION, READERS
    from egopipe.stages.dag import Dag

    FACTS = READERS | DETECTION

    def steps_of(loaded):
        return Dag(loaded).all_steps()

    def ensure(step, build):
        step.build = lambda attempt: build(attempt.work)
        step.prepare = step.when_current = step.damage = engine.nothing
        return engine.ensure(step)


def stand_in_manifest(name, dataset):
    cameras = {
        camera: {"height": 48, "width": 64, "codec": "raw", "shard": f"images/{camera}/c", "seal": "0"}
        for camera in dataset.cameras or ("cam_high", "cam_left_wrist", "cam_right_wrist")
    }
    files = ["state/c.0.0", "action/c.0.0", *(camera["shard"] for camera in cameras.values())]
    episode = {
        "length": 100,
        "fps": 50,
        "tasks": ["uncap the pen"],
        "label": None,
        "state_dim": 14,
        "action_dim": 14,
        "cameras": cameras,
        "files": {file: {"size": 1, "sha256": f"{file} of {name}"} for file in files},
    }
    return Manifest(episodes=[{"id": id, "path": f"episodes/{id}.zarr", **episode} for id in "012"])


def finish(step, config):
    def build(work):
        if step.artifact.stage == "convert":
            name = step.artifact.folder.name
            manifest = stand_in_manifest(name, config.dataset(name))
            write_manifest(work / "manifest.json", manifest)
            return {"tables": manifest.tables_fingerprint, "frames": manifest.frames_fingerprint, **FACTS}
        for output in step.artifact.outputs:
            (work / output).write_text(f"{output} of {step.label}")
        return None

    return ensure(step, build).recipe.fingerprint


if __name__ == "__main__":
    loaded = load_config()
    print(json.dumps({step.label: finish(step, loaded.config) for step in steps_of(loaded)}))
