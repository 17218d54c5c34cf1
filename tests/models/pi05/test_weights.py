import subprocess
import sys

import pytest
import torch

from egopipe.base.errors import InputError
from egopipe.models.pi05.lora import merge_lora
from egopipe.models.pi05.model import Pi05
from egopipe.models.pi05.published_layout import published_tensors
from egopipe.models.pi05.settings import Pi05Settings
from egopipe.models.pi05.weights import fetch_assets, load_weights
from tests.support.files import ROOT
from tests.support.pi05 import ALOHA, random_batch, random_model, sentencepiece_model, write_weights

PALIGEMMA = "paligemma_with_expert.paligemma"
VISION = f"{PALIGEMMA}.model.vision_tower.vision_model"
LANGUAGE = f"{PALIGEMMA}.model.language_model"
EXPERT = "paligemma_with_expert.gemma_expert"
HEAD, EMBEDDING = f"{PALIGEMMA}.lm_head.weight", f"{LANGUAGE}.embed_tokens.weight"


def shapes_of_the_published_file():
    shapes = {}

    def add(module, *shape, bias=False):
        shapes[f"{module}.weight"] = shape
        if bias:
            shapes[f"{module}.bias"] = shape[:1]

    add(f"{VISION}.embeddings.patch_embedding", 1152, 3, 14, 14, bias=True)
    add(f"{VISION}.embeddings.position_embedding", 256, 1152)
    for layer in (f"{VISION}.encoder.layers.{index}" for index in range(27)):
        for name in ("layer_norm1", "layer_norm2"):
            add(f"{layer}.{name}", 1152, bias=True)
        for name in ("q", "k", "v", "out"):
            add(f"{layer}.self_attn.{name}_proj", 1152, 1152, bias=True)
        add(f"{layer}.mlp.fc1", 4304, 1152, bias=True)
        add(f"{layer}.mlp.fc2", 1152, 4304, bias=True)
    add(f"{VISION}.post_layernorm", 1152, bias=True)
    add(f"{PALIGEMMA}.model.multi_modal_projector.linear", 2048, 1152, bias=True)
    for stream, width, mlp in [(LANGUAGE, 2048, 16384), (f"{EXPERT}.model", 1024, 4096)]:
        norms = [f"{stream}.norm"]
        for layer in (f"{stream}.layers.{index}" for index in range(18)):
            for name, rows in [("q", 2048), ("k", 256), ("v", 256)]:
                add(f"{layer}.self_attn.{name}_proj", rows, width)
            add(f"{layer}.self_attn.o_proj", width, 2048)
            add(f"{layer}.mlp.gate_proj", mlp, width)
            add(f"{layer}.mlp.up_proj", mlp, width)
            add(f"{layer}.mlp.down_proj", width, mlp)
            norms += [f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm"]
        for norm in norms:
            if stream == LANGUAGE:
                add(norm, 2048)
            else:
                add(f"{norm}.dense", 3072, 1024, bias=True)
    add(f"{PALIGEMMA}.lm_head", 257152, 2048)
    add(f"{EXPERT}.lm_head", 257152, 1024)
    add("action_in_proj", 1024, 32, bias=True)
    add("action_out_proj", 32, 1024, bias=True)
    add("time_mlp_in", 1024, 1024, bias=True)
    add("time_mlp_out", 1024, 1024, bias=True)
    return shapes


def test_base_has_the_812_published_names_and_shapes():
    with torch.device("meta"):
        tensors = published_tensors(Pi05(Pi05Settings(size="base", weights="random"), [ALOHA], {}))
    assert {name: tensor.shape for name, tensor in tensors.items()} == shapes_of_the_published_file()
    assert len(tensors) == 812
    assert sum(tensor.numel() for tensor in tensors.values()) == 3_616_757_520


@pytest.fixture(scope="module")
def trained():
    return random_model(seed=1)


def loaded(source, **settings):
    model = random_model(weights=str(source), **{"tokenizer": "bytes", **settings})
    load_weights(model.settings, model)
    return model


def as_lerobot_saves(tensors):
    return {f"model.{name}": tensor for name, tensor in tensors.items()}


def with_a_stale_head(tensors):
    return tensors | {EMBEDDING: tensors[HEAD], HEAD: torch.zeros_like(tensors[HEAD])}


def with_the_embedding_only(tensors):
    return {EMBEDDING if name == HEAD else name: tensor for name, tensor in tensors.items()}


@pytest.mark.setting("runs.*.model.weights")
@pytest.mark.parametrize(
    ("layout", "written", "given"),
    [
        (dict, "pi05 [v2]", "pi05 [v2]"),
        (dict, ".", "model.safetensors"),
        (as_lerobot_saves, "pretrained_model", "pretrained_model"),
        (lambda tensors: as_lerobot_saves(with_a_stale_head(tensors)), "last/pretrained_model", "last"),
        (with_the_embedding_only, ".", "."),
    ],
    ids=["openpi folder", "file", "LeRobot folder", "LeRobot with both tables", "table as embedding"],
)
def test_each_layout_loads_exactly(trained, tmp_path, layout, written, given):
    write_weights(tmp_path / written, layout(published_tensors(trained)))
    torch.testing.assert_close(loaded(tmp_path / given).state_dict(), trained.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("stored", "held"), [(torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16)]
)
def test_loading_is_in_place_and_keeps_the_model_s_precision(trained, tmp_path, stored, held):
    write_weights(tmp_path, {name: each.to(stored) for name, each in published_tensors(trained).items()})
    model = random_model(weights=str(tmp_path), tokenizer="bytes").to(held)
    before = model.state_dict()
    load_weights(model.settings, model)
    expected = {name: each.bfloat16().to(held) for name, each in trained.state_dict().items()}
    torch.testing.assert_close(before, expected, rtol=0, atol=0)


MEASURE_GROWTH = """
import sys
from pathlib import Path
from egopipe.models.pi05.weights import load_weights
from tests.support.pi05 import random_model

def peak_bytes():
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])

model = random_model(size="small", weights=sys.argv[1], tokenizer="bytes")
before = peak_bytes()
load_weights(model.settings, model)
print(peak_bytes() - before)
"""


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_loading_holds_no_second_copy(tmp_path):
    write_weights(tmp_path, published_tensors(random_model(size="small")))
    command = [sys.executable, "-c", MEASURE_GROWTH, tmp_path]
    growth = int(subprocess.check_output(command, cwd=ROOT))
    assert growth < (tmp_path / "model.safetensors").stat().st_size / 4


def test_lora_starts_beside_the_loaded_weights_and_exports_once_merged(trained, tmp_path):
    write_weights(tmp_path / "start", published_tensors(trained))
    model = Pi05(Pi05Settings(weights=str(tmp_path / "start"), tokenizer="bytes", mode="lora"), [ALOHA], {})
    load_weights(model.settings, model)
    batch = random_batch(model)
    torch.testing.assert_close(batch.losses(model), batch.losses(trained), rtol=0.02, atol=0)

    with pytest.raises(ValueError, match="merge_lora"):
        published_tensors(model)
    merge_lora(model)
    exported = write_weights(tmp_path / "merged", published_tensors(model))
    assert torch.equal(batch.actions(loaded(exported)), batch.actions(model))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"time_mlp_in.bias": None}, "1 missing, such as time_mlp_in.bias"),
        ({HEAD: None}, f"1 missing, such as {HEAD}"),
        ({f"{LANGUAGE}.norm.weight": None}, "1 missing"),
        ({"state_proj.weight": torch.zeros(4, 4)}, "1 unexpected, such as state_proj.weight"),
        (
            {"action_out_proj.bias": torch.zeros(1)},
            r"action_out_proj.bias.*\(1,\).*\(32,\)",
        ),
        ({"action_out_proj.bias": torch.zeros(32, dtype=torch.int8)}, "not quantized"),
    ],
)
def test_a_file_that_does_not_fit_is_refused_and_changes_nothing(trained, tmp_path, change, message):
    tensors = published_tensors(trained) | change
    write_weights(tmp_path, {name: tensor for name, tensor in tensors.items() if tensor is not None})
    model = random_model(weights=str(tmp_path), tokenizer="bytes")
    with pytest.raises(InputError, match=message):
        load_weights(model.settings, model)
    torch.testing.assert_close(model.state_dict(), random_model().state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "damage",
    [
        lambda whole: whole[:-100],
        lambda whole: b"",
        lambda whole: b"version https://git-lfs.github.com/spec/v1\n",
    ],
    ids=["cut short", "empty", "LFS pointer"],
)
def test_a_damaged_file_is_named(trained, tmp_path, damage):
    file = write_weights(tmp_path, published_tensors(trained)) / "model.safetensors"
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(InputError, match=r"Cannot read .*model\.safetensors.*download it again"):
        loaded(tmp_path)


def test_a_jax_checkpoint_is_sent_to_the_converter(tmp_path):
    (tmp_path / "params").mkdir()
    with pytest.raises(InputError, match="convert_jax_model_to_pytorch"):
        loaded(tmp_path)


def test_a_tokenizer_that_the_weights_were_not_made_for_is_refused(trained, tmp_path):
    write_weights(tmp_path, published_tensors(trained))
    with pytest.raises(InputError, match=r"lm_head.*model\.tokenizer"):
        loaded(tmp_path, tokenizer="other.model", assets={"tokenizer.model": sentencepiece_model()})


def test_freezing_random_weights_is_warned_of(capsys):
    loaded("random")
    assert not capsys.readouterr().err
    loaded("random", mode="expert_only")
    assert "stay random" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, {}),
        ({"size": "base"}, {"weights": "lerobot/pi05_base", "tokenizer": "google/paligemma-3b-pt-224"}),
        ({"size": "base", "weights": "random"}, {}),
        ({"weights": "a", "tokenizer": "bytes"}, {"weights": "a"}),
        ({"tokenizer": "b"}, {"tokenizer": "b"}),
    ],
)
def test_base_means_the_published_files_unless_told_otherwise(settings, expected):
    assert Pi05Settings(**settings).pretrained_parts().input_files() == expected


@pytest.mark.setting("runs.*.model.tokenizer")
def test_the_tokenizer_travels_with_the_model(tmp_path):
    file = tmp_path / "tokenizer.model"
    file.write_bytes(sentencepiece_model())
    settings = Pi05Settings(tokenizer=str(tmp_path))
    model = Pi05(settings, [ALOHA], fetch_assets(settings))
    file.unlink()
    rebuilt = Pi05(settings, [ALOHA], model.assets())

    ids, rebuilt_ids, byte_ids = (
        random_batch(each).example.observation.context["ids"] for each in (model, rebuilt, random_model())
    )
    assert torch.equal(rebuilt_ids, ids)
    assert ids.count_nonzero() < byte_ids.count_nonzero()
    assert fetch_assets(Pi05Settings()) == {}


@pytest.mark.parametrize(
    "content",
    [lambda: b"", lambda: b'{"version": "1.0"}', lambda: sentencepiece_model(bos_id=-1)],
    ids=["empty", "tokenizer.json", "no start token"],
)
def test_an_unusable_tokenizer_is_named(tmp_path, content):
    (tmp_path / "mine.model").write_bytes(content())
    with pytest.raises(InputError, match=r"mine\.model .*Set model\.tokenizer"):
        fetch_assets(Pi05Settings(tokenizer=str(tmp_path / "mine.model")))
