"""`Stage`, the type of a row. It stands apart from the DAG so that `egopipe --help` need not import that."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Stage:
    """One row of the table of stages. Functions and classes are named as "module:name"."""

    plan: str
    """The function `(dag, name) -> Step`."""
    outputs: tuple[str, ...]
    """The files that a step publishes, the main one first."""
    rule: str
    """The Snakemake rule, in workflow/rules/."""
    command: str | None = None
    """The Typer function, which becomes `egopipe STAGE`."""
    heading: str | None = None
    """The config's heading, such as "runs", with a step for each entry. None for a part of another stage."""
    section: str | None = None
    """An optional section of such an entry. An entry without it has no step."""
    metrics: str | None = None
    """For a stage that evaluates a run's model: the function from its main output's JSON to its metrics."""
    title: str | None = None
    """What the site calls its result and its page. Default: the stage's name."""
    verdict: str | None = None
    """The function from its main output's JSON to a pair: a sentence for the site, and "good", "bad" or
    "open"."""
    trials: str | None = None
    """For a stage that trains variants of a run: the subclass of `Trials` that derives them."""
    scraps: tuple[str, ...] = ()
    """Glob patterns of any other files that a step writes, which `egopipe clean` may delete."""

    @property
    def page(self) -> str | None:
        """The output that is a web page, if there is one."""
        return next((name for name in self.outputs if name.endswith(".html")), None)

    def applies_to(self, entry: Any) -> bool:
        """Return whether an entry under the stage's heading has a step."""
        return self.section is None or getattr(entry, self.section) is not None
