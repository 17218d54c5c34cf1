"""Small pi0.5 models, batches and files."""

import io
from dataclasses import dataclass

import numpy as np
import sentencepiece
import torch
from safetensors.torch import save_file

from egopipe.models import flow
from egopipe.models.interface import Embodiment, Example, Observation
from egopipe.models.pi05.model import Pi05
from egopipe.models.pi05.published_layout import published_tensors
from egopipe.models.pi05.settings import Pi05Settings

ALOHA = Embodiment("aloha", ("cam_high", "cam_left_wrist", "cam_right_wrist"), 14, 14, horizon=6)
TASKS = ("uncap the pen", "wait", "put the red cube in the bowl on the left")


def random_like(name, tensor):
    """Return random weights, large enough that every tensor matters and too small to saturate a softmax."""
    is_norm_scale = tensor.ndim == 1 and name.endswith("weight")
    return torch.randn_like(tensor) * (0.3 if tensor.ndim == 1 else tensor[0].numel() ** -0.5) + is_norm_scale


def random_model(embodiments=(ALOHA,), seed=0, assets=None, **settings):
    """Return a model in which every weight is random, since initial zeros would hide a wrong connection."""
    torch.manual_seed(seed)
    model = Pi05(Pi05Settings(**settings), embodiments, assets or {})
    for name, tensor in model.state_dict().items():
        tensor.copy_(random_like(name, tensor))
    return model


def random_published_tensors(model):
    return {name: random_like(name, tensor) for name, tensor in published_tensors(model).items()}


def write_weights(folder, tensors):
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    return folder


def sentencepiece_model(**options):
    """Train a small SentencePiece model with PaliGemma's special ids, digits and whitespace rules."""
    model = io.BytesIO()
    lines = [f"Task: {task}, State: 12 255 -1 7 40 98 63; Action: " for task in TASKS]
    paligemma = {"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3, "split_digits": True}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=model,
        model_type="bpe",
        vocab_size=320,
        byte_fallback=True,
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        normalization_rule_name="identity",
        num_threads=1,
        minloglevel=2,
        **paligemma | options,
    )
    return model.getvalue()


@dataclass(frozen=True)
class Batch:
    """An example, and what its context was made from."""

    example: Example
    tasks: tuple[str, ...]
    state: np.ndarray
    present: dict[str, np.ndarray]

    def losses(self, model):
        return model([self.example])[0][0]

    def actions(self, model):
        return model.sample_actions(self.example.observation, self.example.draws["noise"])


def random_batch(model, embodiment=ALOHA, tasks=TASKS, present=None, seed=0, device="cpu"):
    """Return a random batch. `present` has a flag per sample for each camera, by default all true."""
    generator = torch.Generator().manual_seed(seed)
    size, horizon = len(tasks), embodiment.horizon

    def uniform(*shape):
        return torch.rand(size, *shape, generator=generator)

    if present is None:
        present = dict.fromkeys(model.cameras(embodiment.name), [True] * size)
    present = {camera: np.array(flags, dtype=bool) for camera, flags in present.items()}
    state = 2.4 * uniform(embodiment.state_dim) - 1.2
    actions = 2 * uniform(horizon, embodiment.action_dim) - 1
    noise = torch.randn(size, *model.noise_shape(embodiment.name), generator=generator)
    time = flow.draw_time(size, generator)
    is_pad = torch.arange(horizon) >= horizon - torch.arange(size)[:, None] % horizon
    images = {camera: uniform(3, model.image_size, model.image_size).to(device) for camera in present}
    context = model.host_context(embodiment.name, tasks, state.numpy(), present)
    observation = Observation(
        embodiment.name, images, state.to(device), {name: each.to(device) for name, each in context.items()}
    )
    example = Example(
        observation,
        actions.to(device),
        is_pad.to(device),
        {"noise": noise.to(device), "time": time.to(device)},
    )
    return Batch(example, tuple(tasks), state.numpy(), present)


def gradients(model, batch):
    model.zero_grad()
    batch.losses(model).mean().backward()
    return {name: each.grad for name, each in model.named_parameters() if each.grad is not None}


def relative_error(found, expected):
    return ((found - expected).norm() / expected.norm()).item()
