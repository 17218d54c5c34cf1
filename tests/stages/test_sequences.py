"""Random sequences of edits, builds, kills, copies, moves and `clean`, through the real engine.

After each step, what is called current is what a fresh build would give, and no finished model is gone unless
`clean` listed it. `--hypothesis-profile=long` draws many more.
"""

import json
import os
import shutil
import tempfile
from contextlib import chdir, contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from egopipe import open_store
from egopipe.snakemake_bridge import Pipeline
from tests.support.stand_ins import StandInProject, store_content

RUNS = st.sampled_from(["base", "tuned"])
COMMANDS = st.one_of(
    st.just(("convert", "--dataset", "d")),
    st.tuples(st.sampled_from(["train", "evaluate"]), st.just("--run"), RUNS),
)
FILE_START = {"learnt": "a published model", "id": "published"}


class Killed(BaseException):
    pass


@contextmanager
def killed_after(operations):
    """Once the count is reached, no file can be renamed or removed, so no handler tidies up either."""
    left = [operations]

    def fatal(original):
        def operation(path, *arguments, **options):
            left[0] -= not str(path).endswith(".lock")
            if left[0] < 0 and not str(path).endswith(".lock"):
                raise Killed
            return original(path, *arguments, **options)

        return operation

    with pytest.MonkeyPatch.context() as patch, suppress(Killed):
        for name in "rename", "replace", "unlink", "rmdir":
            patch.setattr(os, name, fatal(getattr(os, name)))
        yield


class Sequences(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder, self.patch = Path(tempfile.mkdtemp()), pytest.MonkeyPatch()
        self.project = StandInProject(self.folder / "0", self.patch)
        (self.project.root / "start.ckpt").write_text(json.dumps(FILE_START))
        self.actions = {f"episode_{number}": number for number in range(3)}
        self.settings = {
            "datasets.d.images.size": 8,
            "datasets.d.actions.horizon": 2,
            "datasets.d.episodes.exclude": [],
            "runs.base.train.lr": 1,
            "runs.tuned.train.lr": 1,
            "runs.tuned.init_from": None,
        }
        self.file_start = FILE_START
        self.has_source = True
        self.models = set()  # every model that was finished, or that the user put there

    def teardown(self):
        self.patch.undo()
        shutil.rmtree(self.folder)

    @property
    def results(self):
        return self.project.root / "results"

    @rule(
        edit=st.one_of(
            st.tuples(st.just("datasets.d.actions.horizon"), st.sampled_from([2, 3])),
            st.tuples(
                st.sampled_from(["runs.base.train.lr", "runs.tuned.train.lr"]), st.sampled_from([1, 2])
            ),
            st.tuples(
                st.just("runs.tuned.init_from"),
                st.sampled_from([None, "start.ckpt", "results/base/model.ckpt"]),
            ),
            st.tuples(st.just("datasets.d.episodes.exclude"), st.sampled_from([[], ["episode_0"]])),
            st.tuples(st.just("datasets.d.images.size"), st.sampled_from([4, 8])),
        )
    )
    def edit_the_config(self, edit):
        self.project.edit(*edit)
        self.settings.update([edit])

    @precondition(lambda self: self.has_source)
    @rule(number=st.integers(2, 3), value=st.sampled_from([None, 2, 7]))
    def edit_the_source(self, number, value):
        if value is None:
            (self.project.source / f"episode_{number}.hdf5").unlink(missing_ok=True)
            self.actions.pop(f"episode_{number}", None)
        else:
            self.project.record(number, value)
            self.actions[f"episode_{number}"] = value

    @rule(name=st.sampled_from(["a published model", "another"]))
    def replace_the_starting_file(self, name):
        self.file_start = FILE_START | {"learnt": name}
        (self.project.root / "start.ckpt").write_text(json.dumps(self.file_start))

    @rule(command=COMMANDS, force=st.booleans())
    def build(self, command, force):
        earlier = self.project.contents()
        printed = self.project.say(*command, *["--force"] * force, status=None)
        if force and command[0] == "train" and not self.project.status:
            assert (self.results / command[2] / "model.ckpt").read_bytes() not in earlier
        if self.project.status:
            assert not self.has_source and "does not exist" in printed, printed
        else:
            assert self.project.states()[f"{command[0]} {command[2]}"] == "up to date"

    @rule(command=COMMANDS, force=st.booleans(), operations=st.integers(0, 30))
    def build_and_get_killed(self, command, force, operations):
        with killed_after(operations):
            self.project.say(*command, *["--force"] * force, status=None)
            assert self.project.status in (0, 2)

    @rule(swap_back=st.booleans())
    def train_while_the_starting_file_is_swapped(self, swap_back):
        before = self.file_start["learnt"]
        self.project.before_reading = lambda: self.replace_the_starting_file("swapped in")
        self.project.after_reading = lambda: swap_back and self.replace_the_starting_file(before)
        os.utime(self.project.root / "start.ckpt", (1, 1))
        self.project.say("train", "tuned", status=None)
        assert self.project.status in (0, 2)
        self.project.before_reading = self.project.after_reading = lambda: None

    @rule(run=RUNS)
    def let_snakemake_delete_the_outputs(self, run):
        workflow = SimpleNamespace(
            config_settings=SimpleNamespace(configfiles=[], config={}),
            dag_settings=SimpleNamespace(forcerun=(), forcetargets=False, forceall=False),
            configfiles=[],
            config={},
            remote_exec=False,
            dryrun=False,
        )
        with chdir(self.project.root), pytest.MonkeyPatch.context() as patch:
            patch.setattr(os, "environ", os.environ | {"EGOPIPE_DEBUG": "1"})
            pipeline = Pipeline(workflow)
            pipeline.marker(step := pipeline.step("train", run))
            for path in (*step.artifact.paths, step.artifact.log):
                path.unlink(missing_ok=True)

    @rule(run=RUNS, old=st.none() | st.integers(0, 9))
    def copy_over_a_model(self, run, old):
        known = sorted(self.results.glob("*/history/*/model.ckpt"), key=lambda path: path.stat().st_mtime_ns)
        content = known[old % len(known)].read_bytes() if old is not None and known else None
        target = self.results / run / "model.ckpt"
        target.parent.mkdir(parents=True, exist_ok=True)
        # The user may overwrite a model of their own, but not the only copy of one that egopipe made.
        with self.by_the_user(spares=lambda model: model in self.project.contents("history/*/model.ckpt")):
            target.write_bytes(content or os.urandom(8))
        self.models.add(target.read_bytes())

    @rule(run=RUNS, what=st.sampled_from([".train.json", "history", "metrics.csv"]))
    def lose_part_of_a_run(self, run, what):
        with self.by_the_user(spares=lambda model: False):
            path = self.results / run / what
            shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)

    @rule(choice=st.integers(0, 20))
    def leave_a_note(self, choice):
        if folders := [*self.results.glob("**/history/*"), *self.results.glob("data/d/episodes/*.zarr")]:
            folder = sorted(folders, key=lambda path: path.stat().st_mtime_ns)[choice % len(folders)]
            (folder / "notes.txt").write_text(os.urandom(8).hex())

    @rule(with_source=st.booleans())
    def move_the_project(self, with_source):
        project = self.project
        if not with_source and self.has_source and project.states()["convert d"] == "up to date":
            project.say("convert", "--dataset", "d")
            shutil.rmtree(project.source)
            self.has_source = False
        root = self.folder / str(int(project.root.name) + 1)
        shutil.copytree(project.root, root, copy_function=shutil.copy)
        shutil.rmtree(project.root)
        project.root, project.config = root, root / "config/config.yaml"
        project.source = root / "recordings/coded"

    @rule()
    def clean(self):
        before = {path: path.read_bytes() for path in self.results.glob("*/history/*/model.ckpt")}
        states, notes = self.project.states(), self.project.contents("notes.txt")
        listed = self.project.say("clean", "--delete")
        gone = {
            model
            for path, model in before.items()
            if str(path.parent.relative_to(self.project.root)) in listed.split()
        }
        self.models -= gone - self.project.contents()
        assert self.project.contents("notes.txt") == notes
        now = self.project.states()
        assert all(now[label] == state for label, state in states.items() if "up to date" in state)
        assert all("computed" in now[label] for label, state in states.items() if "already computed" in state)

    @contextmanager
    def by_the_user(self, spares):
        spared = set(filter(spares, self.models))
        yield
        self.models &= spared | self.project.contents()

    def expected(self, run):
        init_from = self.settings.get(f"runs.{run}.init_from")
        starts = {None: None, "start.ckpt": self.file_start["learnt"]}
        excluded = self.settings["datasets.d.episodes.exclude"]
        actions = {name: value for name, value in self.actions.items() if name not in excluded}
        return {
            "store": {"actions": actions, "size": self.settings["datasets.d.images.size"]},
            "statistics": {"actions": actions, "horizon": self.settings["datasets.d.actions.horizon"]},
            "lr": self.settings[f"runs.{run}.train.lr"],
            "start": starts[init_from] if init_from in starts else self.expected("base"),
        }

    @invariant()
    def what_is_current_is_right(self):
        current = {label for label, state in self.project.states().items() if state == "up to date"}
        read = self.project.read
        if "convert d" in current:
            assert store_content(open_store(self.results / "data/d")) == self.expected("base")["store"]
        if "normstats d" in current:
            assert read("data/d/norm_stats.json") == self.expected("base")["statistics"]
        for run in "base", "tuned":
            for stage, output in ("train", "model.ckpt"), ("evaluate", "eval.json"):
                if f"{stage} {run}" in current:
                    assert read(f"{run}/{output}")["learnt"] == self.expected(run)
            if {f"train {run}", f"evaluate {run}"} <= current:
                assert read(f"{run}/eval.json") == read(f"{run}/model.ckpt")
        if {"train base", "train tuned"} <= current and "base" in str(self.settings["runs.tuned.init_from"]):
            assert read("tuned/model.ckpt")["start_id"] == read("base/model.ckpt")["id"]

    @invariant()
    def no_model_is_lost(self):
        assert self.models <= self.project.contents()
        finished = (
            receipt.with_name("model.ckpt") for receipt in self.results.glob("*/history/*/receipt.json")
        )
        self.models |= {path.read_bytes() for path in finished if path.exists()}


TestSequences = pytest.mark.long(Sequences.TestCase)
TestSequences.settings = settings(max_examples=settings.default.max_examples // 5, stateful_step_count=40)
