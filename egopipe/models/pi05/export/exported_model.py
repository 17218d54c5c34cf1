"""The base class of pi0.5's two exporters."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from torch import Tensor

from egopipe.actions.norm_stats import Summary
from egopipe.config.models import EXPORT_FORMATS
from egopipe.models.exporting import statistics_in_use
from egopipe.models.pi05.export import limits
from egopipe.models.pi05.lora import merge_lora
from egopipe.models.pi05.model import TOKENIZER_ASSET, Pi05
from egopipe.models.pi05.prompt import prompt_ids
from egopipe.models.pi05.published_layout import published_tensors
from egopipe.models.pi05.sizes import PUBLISHED_VOCABULARY

if TYPE_CHECKING:
    from egopipe.policy.robot import Robot

STOCK_PROMPT_TOKENS = 200


@dataclass(frozen=True)
class ExportedModel(ABC):
    """A trained pi0.5 and its robot. Each format is a subclass."""

    TARGET: ClassVar[str]

    model: Pi05
    robot: "Robot"

    @abstractmethod
    def write(self, folder: Path) -> list[str]: ...

    @property
    def slots(self) -> dict[str, str]:
        return self.model.slots[self.robot.name]

    @property
    def state_in_prompt(self) -> bool:
        return self.model.settings.state_in_prompt and self.robot.state_dim > 0

    @property
    def has_published_tokenizer(self) -> bool:
        return self.model.tokenizer.vocab_size() == PUBLISHED_VOCABULARY

    def nonstandard(self) -> list[str]:
        reasons = limits.nonstandard_settings(self.model.settings)
        if self.model.settings.tokenizer_source() and not self.has_published_tokenizer:
            reasons.append(
                f"its tokenizer has {self.model.tokenizer.vocab_size()} tokens, unlike PaliGemma's"
            )
        return reasons

    def unsupported(self) -> list[str]:
        """Return the reasons against the export that apply to both formats."""
        per_step = self.statistics()["actions"].mean.ndim > 1
        reasons = limits.unsupported_settings(self.TARGET, self.model.settings, self.robot.actions, per_step)
        if not self.slots:
            reasons.append(f"It reads no camera, and {EXPORT_FORMATS[self.TARGET]} needs one.")
        return reasons

    def statistics(self) -> dict[str, Summary]:
        return statistics_in_use(self.robot)

    def prompt_tokens(self) -> int:
        """Return a token limit that fits every prompt. Both libraries truncate the end, which holds the
        state."""
        widest_state = np.ones(self.robot.state_dim) if self.state_in_prompt else None
        prompts = [prompt_ids(self.model.tokenizer, task, widest_state) for task in self.robot.tasks or [""]]
        return max(STOCK_PROMPT_TOKENS, *map(len, prompts))

    def tensors(self) -> dict[str, Tensor]:
        """Merge any adapters into the model, and return its float32 weights by their published names."""
        merge_lora(self.model)
        return published_tensors(self.model.float())

    def write_tokenizer(self, folder: Path) -> None:
        """Write the tokenizer, so that `model.tokenizer: DIR` needs no download. Neither library reads it."""
        if content := self.model.assets().get(TOKENIZER_ASSET):
            (folder / TOKENIZER_ASSET).write_bytes(content)
