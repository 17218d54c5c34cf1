import os
import re
from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from egopipe.base.gpus import visible_gpus
from tests import null_gpu
from tests.support.buckets import keep_off_the_cloud

_NO_CLOUD = keep_off_the_cloud()

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("long", settings.get_profile("seeded"), max_examples=2000, derandomize=False)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def recordings():
    """The folder of public recordings that docs/development.md lists."""
    folder = os.environ.get("EGOPIPE_TEST_DATA")
    if not folder:
        pytest.skip("EGOPIPE_TEST_DATA is not set")
    return Path(folder).resolve()


@pytest.fixture(scope="module")
def browser():
    from benchmarks.browser import start_chromium

    with start_chromium() or pytest.skip("needs chromium and chromedriver") as started:
        yield started


if not (null_gpu.is_present() or visible_gpus()):
    os.environ["TRITON_INTERPRET"] = "1"  # which Triton reads when it is imported

collect_ignore = [] if null_gpu.is_present() else ["null_gpu"]
collect_ignore += [] if find_spec("lerobot") else ["lerobot"]


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """Under `-m gpu`, skip a file that needs PyAV or Snakemake, which the GPU machine may lack."""
    report = yield
    missing = re.search("No module named '(av|snakemake)'", report.longreprtext)
    if missing and collector.config.option.markexpr == "gpu":
        report.outcome, report.longrepr = "skipped", (str(collector.path), 0, missing[0])
    return report


def pytest_collection_modifyitems(items):
    """Start the tests that take minutes first. Started last, they would leave the other workers idle."""
    items.sort(key=lambda item: item.path.name not in ("test_closed_loop.py", "test_docs.py"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no CUDA device")


@pytest.fixture(scope="session")
def _built_project(tmp_path_factory):
    """A trained project that real Snakemake builds once for all of xdist's workers."""
    for package in "av", "snakemake":  # which the machine of `make gpu` may lack
        pytest.importorskip(package)
    from tests.support.once import built_once
    from tests.support.projects import Project

    return Project(built_once(tmp_path_factory, "built", lambda root: Project.create(root).snakemake()))


@pytest.fixture
def project(_built_project, tmp_path):
    """A project with a small coded dataset and a trained pi05, in a folder whose name needs quoting."""
    return _built_project.copy(tmp_path / "my project's $copy")


@pytest.fixture
def cheap(tmp_path, monkeypatch):
    """A project with the runs `base` and `tuned`, whose stages after `convert` are stand-ins."""
    from tests.support.stand_ins import StandInProject

    return StandInProject(tmp_path / "project", monkeypatch)


@pytest.fixture
def small(project):
    """The project, with a run `small` that trains in a fraction of a second."""
    from tests.support.projects import SMALL

    project.edit("runs.small", SMALL)
    return project


@pytest.fixture
def no_report(monkeypatch):
    """Skip the training report, which takes longer to draw than these tests take to train."""
    monkeypatch.setattr(
        "egopipe.stages.train.run.write_training_report", lambda path, *_: path.write_text("")
    )


@pytest.fixture
def mishaps(monkeypatch):
    """A dict from a step to a function that is called once with the trainer, just before that step."""
    from egopipe.training.trainer import Trainer

    planned, step = {}, Trainer.step

    def eventful_step(trainer, steps_done, passes):
        planned.pop(steps_done + 1, lambda _: None)(trainer)
        return step(trainer, steps_done, passes)

    monkeypatch.setattr(Trainer, "step", eventful_step)
    return planned


@pytest.fixture
def steps_taken(monkeypatch):
    """A list that gets the number of each training step that this process takes."""
    from egopipe.training.trainer import Trainer

    taken, step = [], Trainer.step

    def counted_step(trainer, steps_done, passes):
        taken.append(steps_done + 1)
        return step(trainer, steps_done, passes)

    monkeypatch.setattr(Trainer, "step", counted_step)
    return taken
