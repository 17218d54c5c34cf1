"""The `profile` section of a run."""

from typing import Annotated, Literal

from pydantic import BeforeValidator

from egopipe.config.base import Count, Section, as_list

Variant = Literal["per-image", "batched", "compiled"]


class ProfileSettings(Section):
    variants: Annotated[tuple[Variant, ...], BeforeValidator(as_list)] = ("per-image", "batched", "compiled")
    """The ways of running the step that are shown side by side. The run's own is always among them."""
    warmup: Count = 5
    """Steps before anything is measured. Compiling happens in these."""
    steps: Count = 20
    """Steps that are timed, with the profiler off."""
    traced_steps: Count = 3
    """Steps under the profiler, which give the counts and the trace."""
    max_launches: Count | None = None
    """Fail if a step launches more kernels than this. It needs a GPU."""
    max_ops: Count | None = None
    """Fail if a step dispatches more operators than this."""
