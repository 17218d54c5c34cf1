"""One entry under `abtests`."""

from typing import Annotated

from pydantic import BeforeValidator, Field, JsonValue

from egopipe.config.base import Count, Positive, Section

Overrides = Annotated[dict[str, JsonValue], BeforeValidator(lambda given: {} if given is None else given)]


class AbTestConfig(Section):
    run: str
    """The run that both arms override."""
    a: Overrides = Field(default_factory=dict)
    """The baseline: dotted keys of the run with their values, such as `{augment.batched: false}`."""
    b: Overrides = Field(default_factory=dict)
    """The change that is judged against `a`, written in the same way."""
    both: Overrides = Field(default_factory=dict)
    """Overrides for both arms, such as fewer `train.steps`. An arm's own come on top."""
    seeds: Count = 5
    """Pairs of trainings. Their seeds count up from the run's `train.seed`."""
    margin: Annotated[Positive, Field(lt=1)] = 0.05
    """The arms are equivalent if b's loss is shown to lie within this share of a's."""
    max_step_ratio: Positive | None = None
    """`--check` fails if b's step is shown to take more than this many times a's; null sets no limit."""
    rollouts: str | None = None
    """A CSV file of trials on the real robot, with the columns `arm` (a or b) and `success` (1 or 0)."""
