"""Most tests trace with Dynamo and skip Inductor's minutes of code generation; the slow one does it all."""

import re

import pytest
import torch

from egopipe import load_policy
from egopipe.training import compiling
from tests.support.lerobot import write_lerobot
from tests.support.training import make_trainer, train

pytestmark = pytest.mark.usefixtures("no_report")
COMPILED = "train.compile.enabled=true"


@pytest.fixture(autouse=True)
def fresh_dynamo():
    yield
    torch.compiler.reset()


@pytest.fixture
def requests(monkeypatch):
    """The options that torch.compile is given, which here only traces."""
    seen, real_compile = [], torch.compile

    def trace_only(function, **options):
        seen.append(options)
        return real_compile(function, backend="eager", dynamic=options["dynamic"])

    monkeypatch.setattr(torch, "compile", trace_only)
    return seen


@pytest.mark.setting("runs.*.train.compile.mode", "runs.*.train.compile.dynamic")
def test_mode_and_dynamic_reach_torch(project, requests, capsys):
    make_trainer(project, COMPILED)
    assert requests[-1] == {"mode": "default", "dynamic": None}
    assert "CUDA graphs" not in capsys.readouterr().err
    make_trainer(project, COMPILED, "train.compile.mode=reduce-overhead", "train.compile.dynamic=true")
    assert requests[-1] == {"mode": "reduce-overhead", "dynamic": True}
    assert re.search("CUDA graphs.*hang", capsys.readouterr().err)


def test_a_missing_compiler_is_a_clear_error(project, monkeypatch, capsys):
    monkeypatch.setenv("CXX", "no-such-compiler")
    train(project, COMPILED, "train.device=cpu", status=2)
    assert re.search(r"C\+\+ compiler.*no-such-compiler.*CXX", capsys.readouterr().err)


@pytest.mark.long
@pytest.mark.parametrize("run", ["pi05", "hpt"])
def test_epoch_ends_evaluation_and_a_second_embodiment_recompile_nothing(project, requests, tmp_path, run):
    project.edit(
        "datasets.other", {"source": str(write_lerobot(tmp_path / "other", (5, 5), cameras=("top",)))}
    )
    settings = ("datasets={coded: 2, other: 1}", "train.batch_size=7", "train.steps=9", "train.eval_every=2")
    model, _ = train(project, COMPILED, *settings, run=run)
    compilation = model["provenance"]["compilation"]
    assert 0 < compilation.pop("graphs") <= 12
    assert compilation == {"recompiles": 0, "graph_breaks": 0, "fallbacks": 0}

    requests.clear()
    load_policy(project.root / f"results/{run}/model.ckpt", dataset="other")
    assert requests == []


def test_recompiles_and_fallbacks_are_reported(project, requests, monkeypatch, capsys):
    monkeypatch.setattr(compiling, "_GRAPHS_PER_BLOCK_CLASS", 2)
    trainer = make_trainer(project, COMPILED, "train.compile.dynamic=false")
    block = trainer.model.vision.blocks[0]
    for step in (1, 2, 3):
        with trainer.compilation.training_step(step):
            block(torch.zeros(step, 4, trainer.model.size.vision.width))
    printed = capsys.readouterr().err
    assert "Step 2 recompiled 1 graph" in printed
    assert re.search("step 3 .*eagerly", printed)


@pytest.mark.long
@pytest.mark.setting("runs.*.train.compile.enabled")
@pytest.mark.parametrize("run", ["pi05", "hpt"])
@pytest.mark.long
def test_compiled_and_eager_training_agree(project, run):
    eager, eager_metrics = train(project, "train.precision=float32", run=run)
    compiled, metrics = train(project, "train.precision=float32", COMPILED, run=run)
    assert compiled["provenance"]["compilation"]["graphs"] > 0
    assert list(compiled["state_dict"]) == list(eager["state_dict"])
    for name in ("loss", "grad_norm", "heldout_loss"):
        assert metrics[name] == pytest.approx(eager_metrics[name], rel=1e-4)
