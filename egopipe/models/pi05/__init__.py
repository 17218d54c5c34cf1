"""pi0.5: a SigLIP vision tower, a Gemma prefix, and an action expert that is trained by flow matching."""

from egopipe.models.pi05.lora import merge_lora
from egopipe.models.pi05.model import Pi05, build

__all__ = ["Pi05", "build", "merge_lora"]
