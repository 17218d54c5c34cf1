"""A run is stale once the hub's repository that it starts from has other weights."""

import pytest

from egopipe.base import buckets
from egopipe.config.loading import load_config
from egopipe.models.downloads import locate
from egopipe.stages.table import open_dag
from egopipe.stages.train.step import hub_inputs
from tests.support.hub_projects import logged_in_hub
from tests.support.stand_in_hub import ModelRepository


@pytest.mark.parametrize(
    "model", ["{name: pi05, size: tiny, weights: lab/arm}", "{name: compact, text_encoder: lab/arm}"]
)
def test_other_weights_enter_the_recipe_and_another_card_does_not(monkeypatch, tmp_path, model):
    def inputs():
        settings = [
            f"results={tmp_path}/results",
            "datasets.d.source=x",
            f"runs.r={{datasets: d, model: {model}}}",
        ]
        with open_dag(load_config([], settings), None) as dag:
            return hub_inputs(dag, dag.run("r"))

    def download():
        return locate("lab/arm", ["model.safetensors"], "model.tokenizer").read_bytes()

    with logged_in_hub(monkeypatch, tmp_path) as hub:
        commits = [{"model.safetensors": b"first"}]
        hub.models["lab/arm"] = ModelRepository(False, commits)
        assert inputs() == {} and hub.requests == []
        assert download() == b"first" and inputs() == {}
        commits.append(commits[0] | {"README.md": b"A card", "onnx/config.json": b"{}", "a.gguf": b"copy"})
        assert inputs() == {}

        commits.append({"model.safetensors": b"other"})
        changed = inputs()
        assert "lab/arm" in "".join(changed)
        with buckets.offline():  # a training would then load the first weights
            assert inputs() == {}
        assert download() == b"other"
        with buckets.offline():
            assert inputs() == changed
        commits.append(commits[0])
        assert inputs() == {}
