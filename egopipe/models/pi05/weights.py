"""Reads pi0.5's tokenizer and starting weights."""

import re
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from egopipe.base.console import progress, warn
from egopipe.base.errors import InputError
from egopipe.models.downloads import PublicCopy, locate
from egopipe.models.pi05.model import TOKENIZER_ASSET, Pi05
from egopipe.models.pi05.prompt import make_tokenizer
from egopipe.models.pi05.published_layout import (
    TABLE_AS_EMBEDDING,
    TABLE_AS_HEAD,
    published_names,
    unused_shapes,
)
from egopipe.models.pi05.settings import PUBLISHED_TOKENIZER, Pi05Settings

Shapes = Mapping[str, tuple[int, ...]]

# The ungated copy of the tokenizer, which openpi uses too.
PUBLIC_TOKENIZER = PublicCopy(
    "https://storage.googleapis.com/big_vision/paligemma_tokenizer.model",
    "8986bb4f423f07f8c7f70d0dbe3526fb2316056c17bae71b1ea975e77a168fc6",
)
_WEIGHT_FILES = ("model.safetensors", "pretrained_model/model.safetensors")
_TOKENIZER_FILES = ("tokenizer.model", "paligemma_tokenizer.model")
_FLAT_VISION = re.compile(r"\.vision_tower\.(?!vision_model\.)")
_FLOAT_TYPES = ("F64", "F32", "F16", "BF16")
_LARGEST_TOKENIZER = 100_000_000  # PaliGemma's has 4 MB


def fetch_assets(settings: Pi05Settings) -> dict[str, bytes]:
    """Read the SentencePiece model, unless the tokenizer is bytes."""
    source = settings.tokenizer_source()
    if source is None:
        return {}
    public = PUBLIC_TOKENIZER if source == PUBLISHED_TOKENIZER else None
    file = locate(source, _TOKENIZER_FILES, "model.tokenizer", public)
    remedy = (
        "Set model.tokenizer to PaliGemma's tokenizer.model, and not to tokenizer.json or a Git LFS pointer."
    )
    try:
        with file.open("rb") as stream:
            content = stream.read(_LARGEST_TOKENIZER)
        has_start_token = bool(content) and make_tokenizer(content).bos_id() >= 0
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}. {remedy}") from error
    except (RuntimeError, ValueError) as error:
        raise InputError(f"{file} is not a SentencePiece model. {remedy}") from error
    if not has_start_token:
        raise InputError(f"{file} has no token for the start of a text. {remedy}")
    return {TOKENIZER_ASSET: content}


def download(settings: Pi05Settings) -> None:
    """Download the tokenizer and the weights into the hub's cache."""
    fetch_assets(settings)
    if source := settings.weights_source():
        _weights_file(source)


@torch.no_grad()
def load_weights(settings: Pi05Settings, model: Pi05) -> None:
    """Copy the starting weights into `model`, which changes only if the whole file fits it."""
    source = settings.weights_source()
    if source is None:
        if settings.mode != "full":
            warn(f"model.mode is {settings.mode} and the weights are random, so the frozen ones stay random.")
        return
    file = _weights_file(source)
    stored_shapes = _read_shapes(file)
    stored_names = _stored_names(stored_shapes)
    targets = {theirs: model.get_parameter(ours) for ours, theirs in published_names(model).items()}
    expected = {name: tuple(target.shape) for name, target in targets.items()} | unused_shapes(model)
    _check_layout(file, {name: stored_shapes[stored] for name, stored in stored_names.items()}, expected)

    with progress("Loading weights", len(targets), "tensors") as advance:
        for name, target in targets.items():
            # Opened for each tensor: a file that stayed mapped would grow into a second copy in memory.
            with safe_open(file, framework="pt") as tensors:
                target.copy_(tensors.get_tensor(stored_names[name]))
            advance()


def _weights_file(source: str) -> Path:
    folder = Path(source).expanduser()
    is_jax = source.startswith("gs://") or (folder / "params").is_dir() or (folder / "_METADATA").is_file()
    if is_jax and not (folder / _WEIGHT_FILES[0]).is_file():
        raise InputError(
            f"{source} is one of openpi's JAX checkpoints. Convert it with openpi's "
            "examples/convert_jax_model_to_pytorch.py, and set model.weights to the result."
        )
    return locate(source, _WEIGHT_FILES, "model.weights")


def _read_shapes(file: Path) -> Shapes:
    try:
        with safe_open(file, framework="pt") as tensors:
            names = tensors.keys()
            slices = {name: tensors.get_slice(name) for name in names}
            types = {name: each.get_dtype() for name, each in slices.items()}
            shapes = {name: tuple(each.get_shape()) for name, each in slices.items()}
    except (SafetensorError, OSError) as error:
        raise InputError(
            f"Cannot read {file} as safetensors: {error}. If it is cut short or is a Git LFS pointer, "
            "download it again; otherwise set model.weights to a model.safetensors file."
        ) from error
    for name, dtype in types.items():
        if dtype not in _FLOAT_TYPES:
            raise InputError(
                f"{file} holds {name} as {dtype}. Set model.weights to a file that is not quantized."
            )
    return shapes


def _stored_names(stored: Shapes) -> dict[str, str]:
    """Map each published name to the name that this file uses for it."""
    saved_by_lerobot = all(name.startswith("model.") for name in stored)
    names = {name.removeprefix("model.") if saved_by_lerobot else name: name for name in stored}
    # LeRobot 0.7 saves the vision tower without the level `vision_model`, as transformers does from 5.6 on.
    names = {_FLAT_VISION.sub(r"\g<0>vision_model.", name): own for name, own in names.items()}
    # Where a file has both copies of the table, LeRobot trained this one and left the other as it was.
    if TABLE_AS_EMBEDDING in names:
        names[TABLE_AS_HEAD] = names.pop(TABLE_AS_EMBEDDING)
    return names


def _check_layout(file: Path, found: Shapes, expected: Shapes) -> None:
    """Raise an error that counts the missing, unexpected and misshapen tensors, if there are any."""
    faults = {
        "missing": [name for name in expected if name not in found],
        "unexpected": [name for name in found if name not in expected],
        "of another shape": [
            f"{name}, which is {found[name]} and should be {shape}"
            for name, shape in expected.items()
            if found.get(name, shape) != shape
        ],
    }
    counted = [f"{len(names)} {kind}, such as {names[0]}" for kind, names in faults.items() if names]
    if counted:
        raise InputError(
            f"The tensors in {file} do not fit this model: {'; '.join(counted)}. Check that model.weights "
            "holds pi0.5 and not pi0, and that model.size and model.tokenizer are those it was trained with."
        )
