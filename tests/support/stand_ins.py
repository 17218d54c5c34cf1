"""A project whose statistics, training and evaluation are cheap stand-ins, driven by the real engine.

Each stand-in writes down what it really read, so that a test can tell a wrong result from a right one.
"""

import json
import re
import uuid

import h5py
import numpy as np
import yaml

from egopipe.stages.convert.run import converted_store
from tests.support.projects import Project

RUN = {"datasets": "d", "model": {"name": "hpt", "size": "tiny"}, "train": {"lr": 1}}
CONFIG = {
    "datasets": {"d": {"source": "recordings/coded", "actions": {"horizon": 2}, "images": {"size": 8}}},
    "runs": {"base": RUN, "tuned": RUN},
}


def store_content(store):
    """Return each episode's first action, and the side of the stored frames."""
    actions = {episode.id: float(episode.action[0, 0]) for episode in store.episodes}
    return {"actions": actions, "size": store.episodes[0].frames("top", [0]).shape[1]}


class StandInProject(Project):
    def __init__(self, root, monkeypatch):
        super().__init__(root)
        self.built = []  # the label of each stand-in that ran to its end
        self.before_reading = self.after_reading = lambda: None
        self.config.parent.mkdir(parents=True)
        self.config.write_text(yaml.safe_dump(json.loads(json.dumps(CONFIG))))
        for number in range(3):
            self.record(number, number)
        monkeypatch.setattr("egopipe.stages.normstats.run.build_statistics", self._statistics)
        monkeypatch.setattr("egopipe.stages.normstats.step.run_egopipe", lambda *_: None)
        monkeypatch.setattr("egopipe.stages.train.run.run_training", self._training)
        # A stand-in model is no model file, so it has no provenance.
        provenance = {"datasets": {}, "inherits_unknown_episodes": False}
        monkeypatch.setattr("egopipe.policy.model_file.read_provenance", lambda _: provenance)
        monkeypatch.setattr("egopipe.stages.evaluate.run.run_evaluation", self._evaluation)
        monkeypatch.setattr("egopipe.stages.evaluate.report.print_evaluation", lambda _: None)
        monkeypatch.setattr(
            "egopipe.stages.convert.report.write_dataset_report", lambda path, *_: path.write_text("")
        )

    def record(self, number, value):
        self.source.mkdir(parents=True, exist_ok=True)
        with h5py.File(self.source / f"episode_{number}.hdf5", "w") as file:
            file["action"] = value + np.arange(6, dtype="f4").reshape(3, 2)
            file["observations/qpos"] = np.arange(6, dtype="f4").reshape(3, 2) / 2
            file["observations/images/top"] = np.random.default_rng(0).integers(0, 255, (3, 8, 8, 3), "u1")

    def states(self, *options):
        return dict(re.findall(r"^(\w+ \S+) {2,}(.*)$", self.say("status", *options), re.MULTILINE))

    def read(self, output):
        return json.loads((self.root / "results" / output).read_bytes())

    def contents(self, pattern="*.ckpt"):
        return {path.read_bytes() for path in (self.root / "results").rglob(pattern) if path.is_file()}

    def _statistics(self, dag, dataset, build):
        actions = store_content(converted_store(dag, dataset))["actions"]
        horizon = dag.config.dataset(dataset).actions.horizon
        (build.work / "norm_stats.json").write_text(json.dumps({"actions": actions, "horizon": horizon}))
        self.built.append(f"normstats {dataset}")

    def _training(self, dag, run, build):
        settings = dag.run(run)
        self.before_reading()
        named = settings.statistics_file("d")
        statistics = dag.input_path(named) if named else dag.step("normstats", "d").output("norm_stats.json")
        start = settings.init_from and json.loads(dag.input_path(settings.init_from).read_bytes())
        learnt = {
            "store": store_content(converted_store(dag, "d")),
            "statistics": json.loads(statistics.read_bytes()),
            "lr": settings.train.lr,
            "start": start and start["learnt"],
        }
        self.after_reading()
        # As on a GPU, no two trainings give the same bytes, so a lost model cannot be made again.
        model = {"learnt": learnt, "id": uuid.uuid4().hex, "start_id": start and start["id"]}
        for name, text in {"model.ckpt": json.dumps(model), "metrics.csv": "", "report.html": ""}.items():
            (build.work / name).write_text(text)
        self.built.append(f"train {run}")
        return {"summary": "It is a stand-in."}

    def _evaluation(self, dag, run, build):
        self.before_reading()
        (build.work / "eval.json").write_bytes(dag.step("train", run).output("model.ckpt").read_bytes())
        (build.work / "eval.html").write_text("")
        self.built.append(f"evaluate {run}")
