"""transformers' pi0.5, at one of egopipe's sizes and fed with the same batch."""

import numpy as np
import torch
from transformers import PI05Config, PI05ForConditionalGeneration


def load_peer(model, folder, horizon):
    """Load transformers' pi0.5 from the published layout in `folder`, which also checks the names."""
    vision, vocabulary = model.size.vision, len(model.prefix.table)
    vision_config = {
        "model_type": "siglip_vision_model",
        "image_size": vision.image,
        "patch_size": vision.patch,
        "hidden_size": vision.width,
        "intermediate_size": vision.mlp,
        "num_hidden_layers": vision.depth,
        "num_attention_heads": vision.heads,
        "vision_use_head": False,
    }
    vlm_config = {
        "model_type": "paligemma",
        "vision_config": vision_config,
        "text_config": _gemma_config(model.size.prefix, vocabulary),
        "projection_dim": model.size.prefix.width,
        "image_token_id": vocabulary,
    }
    expert_config = _gemma_config(model.size.expert, vocabulary)
    config = PI05Config(vlm_config=vlm_config, dit_config=expert_config, chunk_size=horizon)
    peer, report = PI05ForConditionalGeneration.from_pretrained(
        folder, config=config, attn_implementation="sdpa", output_loading_info=True
    )
    assert not any(report.values()), report
    return peer


def _gemma_config(size, vocabulary):
    return {
        "model_type": "gemma",
        "vocab_size": vocabulary,
        "hidden_size": size.width,
        "intermediate_size": size.mlp,
        "num_hidden_layers": size.depth,
        "num_attention_heads": size.heads,
        "num_key_value_heads": 1,
        "head_dim": size.head_size,
    }


def plain_prompt(task, state):
    """Return the byte tokenizer's ids, with the state binned as openpi bins it."""
    bins = np.digitize(state, np.linspace(-1, 1, 257)[:-1]) - 1
    text = f"Task: {task}, State: {' '.join(map(str, bins))};\nAction: "
    return [2, *(byte + 3 for byte in text.encode())]


def peer_observation(model, batch, cameras, text_length=None, keep_gaps=False):
    """Return the batch as the peer's inputs.

    `cameras` are the slots that it is given, present or not.

    transformers gives an absent camera no tokens. With `keep_gaps` it gets masked ones, as in openpi.
    """
    images, size = batch.example.observation.images, len(batch.tasks)
    black = torch.zeros(size, 3, model.image_size, model.image_size)
    present = np.stack([batch.present.get(camera, np.zeros(size, dtype=bool)) for camera in cameras], axis=1)
    given = np.ones_like(present) if keep_gaps else present
    ids, masks = [], []
    for sample, task in enumerate(batch.tasks):
        image_mask = present[sample, given[sample]].repeat(model.size.vision.tokens).tolist()
        text = plain_prompt(task, batch.state[sample])
        padding = [0] * (text_length - len(text) if text_length else 0)
        ids.append(torch.tensor([len(model.prefix.table)] * len(image_mask) + text + padding))
        masks.append(torch.tensor(image_mask + [1] * len(text) + padding))
    return {
        "input_ids": torch.nn.utils.rnn.pad_sequence(ids, batch_first=True),
        "attention_mask": torch.nn.utils.rnn.pad_sequence(masks, batch_first=True),
        "pixel_values": 2 * torch.stack([images.get(camera, black) for camera in cameras], dim=1) - 1,
        "pixel_attention_mask": torch.from_numpy(given),
    }


def peer_answer(example):
    padding = example.draws["noise"].shape[2] - example.actions.shape[2]
    actions = torch.nn.functional.pad(example.actions, (0, padding))
    return {"actions": actions, "noise": example.draws["noise"], "timestep": example.draws["time"]}
