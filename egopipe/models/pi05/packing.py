"""Lays out a batch's prefix on the host: each sample's images, then its text, then all of its padding.

The published model keeps a place for every camera and masks the absent ones. It numbers positions by valid
tokens only, so closing those gaps changes no result.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

# Rounding the length up keeps the shapes few, and aligned for the fused attention kernels.
LENGTH_BUCKET = 16


def pack_prefix(
    prompts: Sequence[list[int]], present: np.ndarray, image_tokens: int, text_room: int = 0
) -> dict[str, Tensor]:
    """Return the padded token ids, their lengths, and the indices at which image tokens are inserted.

    `present` is bool (cameras, B), in slot order, and `image_tokens` is the number of tokens in one image.
    The padded length leaves room for at least `text_room` tokens of text.
    """
    text_starts = present.sum(axis=0) * image_tokens
    lengths = text_starts + [len(prompt) for prompt in prompts]
    padded_length = -(-max(lengths.max(), text_starts.max() + text_room) // LENGTH_BUCKET) * LENGTH_BUCKET
    ids = np.zeros((len(prompts), padded_length), dtype=np.int64)
    for row, start, prompt in zip(ids, text_starts, prompts, strict=True):
        row[start : start + len(prompt)] = prompt

    # Each present image's first token, as an index into the flattened (B * padded_length) sequence.
    images_before = present.cumsum(axis=0) - 1
    image_starts = np.arange(len(prompts)) * padded_length + images_before * image_tokens
    arrays = {
        "ids": ids,
        "lengths": lengths,
        "image_rows": np.flatnonzero(present),
        "image_places": (image_starts[present][:, None] + np.arange(image_tokens)).ravel(),
    }
    return {name: torch.from_numpy(array).long() for name, array in arrays.items()}
