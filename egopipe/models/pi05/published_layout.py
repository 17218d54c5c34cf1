"""The names and shapes of pi0.5's tensors in the files of openpi and LeRobot."""

import torch
from torch import Tensor

from egopipe.models.pi05.model import Pi05

_PALIGEMMA = "paligemma_with_expert.paligemma"
_VISION = f"{_PALIGEMMA}.model.vision_tower.vision_model"
_LANGUAGE = f"{_PALIGEMMA}.model.language_model"
_EXPERT = "paligemma_with_expert.gemma_expert"

# The token table was tied to the output head, and the published files keep it under the head's name.
TABLE_AS_HEAD = f"{_PALIGEMMA}.lm_head.weight"
TABLE_AS_EMBEDDING = f"{_LANGUAGE}.embed_tokens.weight"

_VISION_BLOCK = {
    "attention_norm": "layer_norm1",
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "output": "self_attn.out_proj",
    "mlp_norm": "layer_norm2",
    "up": "mlp.fc1",
    "down": "mlp.fc2",
}
_GEMMA_BLOCK = {
    "attention_norm": "input_layernorm",
    "attention_norm.modulation": "input_layernorm.dense",
    "attention.query": "self_attn.q_proj",
    "keys_values.key": "self_attn.k_proj",
    "keys_values.value": "self_attn.v_proj",
    "attention.output": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
    "mlp_norm.modulation": "post_attention_layernorm.dense",
    "mlp.gate": "mlp.gate_proj",
    "mlp.up": "mlp.up_proj",
    "mlp.down": "mlp.down_proj",
}
_OUTSIDE_BLOCKS = {
    "vision.patches": f"{_VISION}.embeddings.patch_embedding",
    "vision.norm": f"{_VISION}.post_layernorm",
    "vision.projector": f"{_PALIGEMMA}.model.multi_modal_projector.linear",
    "expert.action_in": "action_in_proj",
    "expert.time_in": "time_mlp_in",
    "expert.time_out": "time_mlp_out",
    "expert.norm.modulation": f"{_EXPERT}.model.norm.dense",
    "expert.action_out": "action_out_proj",
}


def published_names(model: Pi05) -> dict[str, str]:
    """Map each parameter's name to its name in published files. Adapters are left out."""
    names = {
        "vision.positions": f"{_VISION}.embeddings.position_embedding.weight",
        "prefix.table": TABLE_AS_HEAD,
    }
    modules = _published_modules(model)
    for name, _ in model.named_parameters():
        module, _, kind = name.rpartition(".")
        if kind in ("weight", "bias"):
            names[name] = f"{modules[module]}.{kind}"
    return names


def _published_modules(model: Pi05) -> dict[str, str]:
    modules = dict(_OUTSIDE_BLOCKS)

    def add_block(ours: str, theirs: str, parts: dict[str, str]) -> None:
        modules.update({f"{ours}.{part}": f"{theirs}.{published}" for part, published in parts.items()})

    for layer in range(model.size.vision.depth):
        add_block(f"vision.blocks.{layer}", f"{_VISION}.encoder.layers.{layer}", _VISION_BLOCK)
    for layer in range(model.size.prefix.depth):
        prefix_block = f"prefix.blocks.{layer}" if layer < len(model.prefix.blocks) else "prefix.last_block"
        add_block(prefix_block, f"{_LANGUAGE}.layers.{layer}", _GEMMA_BLOCK)
        add_block(f"expert.blocks.{layer}", f"{_EXPERT}.model.layers.{layer}", _GEMMA_BLOCK)
    return modules


def unused_shapes(model: Pi05) -> dict[str, tuple[int, ...]]:
    """Return the shapes of the published tensors that this model omits, since no action depends on them."""
    size = model.size.prefix
    last_layer = f"{_LANGUAGE}.layers.{size.depth - 1}"
    return {
        f"{last_layer}.self_attn.q_proj.weight": (size.heads * size.head_size, size.width),
        f"{last_layer}.self_attn.o_proj.weight": (size.width, size.heads * size.head_size),
        f"{last_layer}.post_attention_layernorm.weight": (size.width,),
        f"{last_layer}.mlp.gate_proj.weight": (size.mlp, size.width),
        f"{last_layer}.mlp.up_proj.weight": (size.mlp, size.width),
        f"{last_layer}.mlp.down_proj.weight": (size.width, size.mlp),
        f"{_LANGUAGE}.norm.weight": (size.width,),
        f"{_EXPERT}.lm_head.weight": (len(model.prefix.table), model.size.expert.width),
    }


def published_tensors(model: Pi05) -> dict[str, Tensor]:
    """Return the tensors of a published file: the model's own, not copied, and zeros for unused ones."""
    names = published_names(model)
    tensors = model.state_dict()
    if tensors.keys() != names.keys():
        raise ValueError("Adapters have no published names. Call merge_lora first.")
    device = model.prefix.table.device
    unused = {name: torch.zeros(shape, device=device) for name, shape in unused_shapes(model).items()}
    return {names[name]: tensor for name, tensor in tensors.items()} | unused
