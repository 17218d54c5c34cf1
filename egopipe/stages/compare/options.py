"""The options that `abtest` and `sweep` share."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

import typer

from egopipe.base.errors import InputError
from egopipe.stages.options import Force, StageOptions

if TYPE_CHECKING:
    from egopipe.plan.steps import Step
    from egopipe.stages.compare.trials import Trials


@dataclass
class TrialOptions(StageOptions):
    """Adds --force, and the hidden options with which Snakemake or a parent process runs a single trial."""

    force: Force = False
    variant: Annotated[str | None, typer.Option("--arm", "--point", hidden=True)] = None
    seed: Annotated[int | None, typer.Option(hidden=True)] = None

    def chosen_trial(self, trials: "Trials") -> "Step | None":
        """Return the trial that the hidden options name, or None if they are absent."""
        if self.variant is None and self.seed is None:
            return None
        if self.variant is None or self.seed is None:
            raise InputError(
                f"The {trials.VARIANT}s and seeds come from the config. To choose the seeds, set "
                f"{trials.HEADING}.{trials.name}.seeds and the run's train.seed."
            )
        return trials.trial(self.variant, self.seed)

    def comparison(self, trials: "Trials") -> "Step":
        """Return the step that compares all trials. --force repeats the trials too."""
        step = trials.dag.step(trials.COMMAND, trials.name)
        if self.force:
            for part in (step, *step.needs):
                part.forced = True
        return step
