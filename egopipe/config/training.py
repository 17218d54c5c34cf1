"""The `train` section of a run."""

import math
from typing import Annotated, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from egopipe.config.base import Count, Integer, Limit, NotNegative, Positive, Section, Share, as_list


class CompileSettings(Section):
    enabled: bool = False
    """Compile the model's repeated blocks with torch.compile, for training steps only."""
    mode: Literal["default", "max-autotune-no-cudagraphs", "reduce-overhead", "max-autotune"] = "default"
    """torch.compile's mode. The last two use CUDA graphs."""
    dynamic: bool | None = None
    """Whether shapes are compiled as dynamic; null is torch's automatic mode."""


class TrainSettings(Section):
    NEUTRAL: ClassVar[frozenset[str]] = frozenset(
        {
            "device",
            "strategy",
            "fast_paths",
            "timeout_minutes",
            "threads",
            "compute_threads",
            "log_every",
            "eval_every",
            "loggers",
            "save_every",
            "save_minutes",
            "keep",
            "snapshot_every",
            "extendable",
        }
    )
    UNHASHED_AT_DEFAULT: ClassVar[frozenset[str]] = frozenset(
        {
            "micro_batch",
            "optimizer",
            "muon_iterations",
            "schedule",
            "decay_share",
            "decay_steps",
            "extends",
            "state",
            "freeze_batch_norm",
        }
    )

    steps: Annotated[Count, Limit(1_000_000_000)] = 30_000
    """Optimizer steps."""
    batch_size: Annotated[Count, Limit(65_536)] = 32
    """Samples in a step, over all datasets, devices and micro-batches."""
    accumulate: Count = 1
    """Split each step into this many micro-batches, to save memory."""
    micro_batch: Count | None = None
    """The most samples that a device processes at once. `accumulate` is raised to match."""
    optimizer: Literal["adamw", "muon", "adam", "adamw8bit"] = "adamw"
    """muon trains the inner matrices with Muon and the rest with AdamW, at the same `lr`. adam adds the
    weight decay to the gradient. adamw8bit keeps large matrices in bfloat16, with 8-bit moments."""
    muon_iterations: Count = Field(default=5, le=20)
    """With muon, the Newton-Schulz iterations. Fewer are less exact, and speed up a small model."""
    lr: Positive = 2.5e-5
    """Peak learning rate."""
    schedule: Literal["cosine", "wsd"] = "cosine"
    """The learning rate after the warm-up. cosine decays at once. wsd (warm-up, stable, decay) holds and
    then decays linearly, so a run with more `steps` resumes from where the decay began."""
    decay_share: Annotated[NotNegative, Field(le=1)] = 0.2
    """With wsd, the fraction of the steps in which the rate decays."""
    decay_steps: Annotated[Count | None, Limit(1_000_000_000)] = None
    """With a cosine, the step at which it ends, warm-up included, as in openpi. Null is `steps`."""
    extends: Annotated[tuple[Count, ...], BeforeValidator(as_list), Field(max_length=100)] = ()
    """With a cosine, the `steps` of the shorter run that this one resumes from, or a list of several."""
    final_lr_share: Annotated[NotNegative, Field(le=1)] = 0.1
    """The decay ends at this fraction of `lr`."""
    warmup_steps: Annotated[Integer, Field(ge=0)] | None = None
    """Steps of linear warm-up; null is a tenth of the steps, and at most 1,000."""
    betas: tuple[Share, Share] = (0.9, 0.95)
    """AdamW's betas."""
    weight_decay: NotNegative = 1e-10
    """Weight decay, which is decoupled in AdamW and Muon."""
    clip: Positive | None = 1.0
    """Largest gradient norm; null does not clip."""
    ema: Share | None = 0.99
    """Decay of the moving average of the weights, which is what gets served. Null keeps none."""
    state: Literal["auto", "shown", "hidden"] = "shown"
    """Whether the model gets the state, in training and afterwards. Without it, a policy has to look. auto
    hides it where the actions are steps or velocities, and a camera shows the scene."""
    freeze_batch_norm: bool | None = None
    """Keep batch norm's starting statistics. Null does so when going on from `init_from` with attempts."""
    seed: Annotated[Integer, Field(ge=0)] = 0
    """Seed of the initial weights, the sample order, the augmentation and the noise."""
    precision: Literal["auto", "float32", "tf32", "bfloat16", "float16", "float8"] = "auto"
    """Precision of the arithmetic. auto is bfloat16 on a GPU that supports it, and for compact also on such
    a CPU. On an older GPU it is float16 for HPT, and otherwise float32. float8 is for pi0.5."""
    compile: CompileSettings = CompileSettings()
    eval_samples: Annotated[Count, Limit(65_536)] = 256
    """Samples per dataset that the held-out loss is computed on."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """auto takes a GPU if there is one."""
    strategy: Literal["auto", "ddp", "fsdp"] = "auto"
    """With several devices, ddp copies the model to each and fsdp shards it with FSDP2. auto shards a
    model whose weights and optimizer would fill over half of a GPU."""
    fast_paths: bool = True
    """On a GPU, use the optimizations that change only rounding. False runs the plain reference code."""
    timeout_minutes: Positive = 10.0
    """How long a rank waits for another that has hung or died, before it exits."""
    threads: Annotated[Count | None, Limit(1024)] = None
    """Threads that decode frames; null chooses by the cores and the device."""
    compute_threads: Count | tuple[tuple[Annotated[Integer, Field(ge=0)], Count], ...] | None = None
    """The most threads for arithmetic; null uses all that the job has. On a CPU the number affects
    rounding. Pairs such as `[[0, 1], [400, 8]]` give a step and the number from that step on."""
    log_every: Count = 25
    """Steps between reads of the losses from the device. Every step gets its row in metrics.csv."""
    eval_every: Count | None = None
    """Steps between held-out losses; null is a fifth of the steps, and at most 1,000."""
    loggers: Annotated[tuple[Literal["tensorboard", "wandb"], ...], BeforeValidator(as_list)] = ()
    """Other places to log metrics to. Each needs the extra of the same name."""
    save_every: Count = 1000
    """Steps between checkpoints."""
    save_minutes: Positive = 30.0
    """A checkpoint is also written when this long has passed since the last."""
    keep: Count = 2
    """Checkpoints kept while training. With one, a damaged checkpoint means starting again."""
    snapshot_every: Count | None = None
    """Steps between the model files in `snapshots/`; null writes none."""
    extendable: bool = True
    """Keep one checkpoint after the end, from which a longer run can resume. False deletes it."""

    @property
    def threads_from_step(self) -> dict[int, int]:
        """`compute_threads` as a mapping from a step to the number of threads from that step on."""
        given = self.compute_threads
        return {0: given} if isinstance(given, int) else dict(sorted(given or ()))

    def passes(self, ranks: int) -> int:
        """Return the number of micro-batches that each device processes in a step."""
        samples_per_pass = ranks * (self.micro_batch or self.batch_size)
        return max(self.accumulate, math.ceil(self.batch_size / samples_per_pass))

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.accumulate > self.batch_size:
            raise ValueError("accumulate splits the batch, so it cannot exceed batch_size")
        if self.optimizer == "adamw8bit" and self.strategy == "fsdp":
            raise ValueError("the moments of adamw8bit cannot be sharded, so set strategy: ddp, or use adamw")
        if self.schedule == "wsd" and self.warmup_steps is None:
            raise ValueError("schedule: wsd needs warmup_steps, since their default would change with steps")
        if self.schedule == "wsd" and self.extends:
            raise ValueError("extends is for a cosine. With schedule: wsd, raising steps is enough")
        if self.decay_steps is not None:
            if self.schedule == "wsd":
                raise ValueError("decay_steps is for a cosine. With schedule: wsd, set decay_share")
            if self.extends:
                raise ValueError("extends is not needed with decay_steps, where raising steps is enough")
            if self.decay_steps <= (self.warmup_steps or 0):
                raise ValueError("decay_steps includes the warm-up, so it must exceed warmup_steps")
        if list(lengths := (*self.extends, self.steps)) != sorted(set(lengths)):
            raise ValueError("extends holds earlier values of steps, so they must rise and stay below steps")
        return self
