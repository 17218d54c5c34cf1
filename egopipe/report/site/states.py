"""Find which published results are stale, at a small fraction of what `egopipe status` may cost."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from egopipe.base import buckets
from egopipe.base.errors import InputError
from egopipe.base.hashes import FileDigests
from egopipe.config.loading import LoadedConfig
from egopipe.plan.artifacts import Receipt
from egopipe.plan.dag import Dag
from egopipe.plan.stage import Stage
from egopipe.plan.steps import PENDING, Step

_MOST_BYTES, _MOST_FILES = 50_000_000, 20_000
_UNCHECKED = "its inputs are not checked, since that takes a while. `egopipe status` checks them"


class State(NamedTuple):
    """Why a result may not be what the config asks for. `word` is "stale", "blocked" or "unchecked"."""

    word: str
    reason: str


class _TooCostly(Exception):
    pass


class _CheapDigests(FileDigests):
    """The cached hashes. It raises `_TooCostly` once too much has been read to find others."""

    def __init__(self, cache_file: Path) -> None:
        super().__init__(cache_file)
        self._left: dict[str, int] = {}  # shared with its `watching` views
        self.refill()

    def refill(self) -> None:
        self._left.update(bytes=_MOST_BYTES, files=_MOST_FILES)

    def of_part(self, path: Path, part: str, compute: Callable[[], str]) -> str:
        def within_budget() -> str:
            self._spend("bytes", path.stat().st_size)
            return compute()

        self._spend("files", 1)
        return super().of_part(path, part, within_budget)

    def _spend(self, what: str, amount: int) -> None:
        if amount > self._left[what]:
            raise _TooCostly
        self._left[what] -= amount


class States:
    """Compares published receipts with the config's recipes. It trusts that outputs are undamaged."""

    def __init__(
        self,
        loaded: LoadedConfig,
        stages: Mapping[str, Stage],
        published: Mapping[tuple[Path, str], Receipt],
        checked: Mapping[str, Step],
    ) -> None:
        """`checked` holds the steps that this process has planned, whose inputs need no second look."""
        self.dag = Dag(loaded, stages)
        self.dag.only_looks = True
        self.dag.digests = self._digests = _CheapDigests(loaded.layout.digests)
        self._published, self._checked = published, checked
        self._states: dict[Step, State | None] = {}

    def of(self, stage: str, name: str) -> State | None:
        """Return the state of a step's published result, or None if it is current."""
        try:
            with buckets.offline():
                return self._of_step(self.dag.step(stage, name))
        except InputError as error:
            return State("blocked", str(error))

    def _of_step(self, step: Step) -> State | None:
        if step not in self._states:
            self._states[step] = self._compare(step)
        return self._states[step]

    def _compare(self, step: Step) -> State | None:
        if (receipt := self._published.get((step.artifact.folder, step.artifact.stage))) is None:
            return State("stale", "not built yet")
        own = self._checked.get(step.label)
        if own and own.receipt and own.receipt.outputs == receipt.outputs:
            step.receipt = receipt
            return None
        stale_needs = [
            need for need in step.needs if (state := self._of_step(need)) and state.word == "stale"
        ]
        known = own if own and own.is_planned and not step.needs else step
        self._digests.refill()
        try:
            if known.recipe.fingerprint == receipt.recipe.fingerprint:
                step.receipt = receipt  # later steps take its hashes from here, and read no file
                return None
        except _TooCostly:
            if not stale_needs:
                step.receipt = receipt
                return State("unchecked", _UNCHECKED)
        else:
            stale_needs = stale_needs if PENDING in known.recipe.inputs.values() else []
        changes = []
        with suppress(_TooCostly):
            changes = known.changes_since(receipt.recipe) if known.is_planned else []
        changes += [f"waits for {need.label}" for need in stale_needs]
        if not changes and known.is_planned and PENDING in known.recipe.inputs.values():
            step.receipt = receipt  # all that is known is as it was, but its split is not made yet
            return State("unchecked", _UNCHECKED)
        return State("stale", "; ".join(changes) or "`egopipe status` says why")
