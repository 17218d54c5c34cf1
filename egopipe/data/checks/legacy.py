"""Find and explain what the stores of release 0.1 lack."""

from collections.abc import Iterator

from egopipe.data.checks.finding import Finding
from egopipe.data.sources.formats import vocabulary
from egopipe.data.store.manifest import Manifest

EXTRINSICS_NOT_KEPT = (
    "A store of release 0.1 does not keep the episodes' own extrinsics. `egopipe inspect` reads them from "
    "the source."
)
GRIPPERS_NOT_READ = (
    "Release 0.1 read a robot without cmd_ee_pose like that, and `egopipe convert --force` adds its "
    "grippers, for `convention: camera_frame`."
)


def droids_state_is_left_out(store: Manifest) -> bool:
    """Return whether a store has DROID's state columns among those that were left out."""
    unused = {entry.partition(" (")[0] for entry in store.about.get("left_out", ())}
    return not store.about.get("state_columns") and unused >= set(vocabulary.DROID_STATE)


def overlooked_state(store: Manifest) -> Iterator[Finding]:
    """Find a DROID store that release 0.1 converted without its state."""
    if droids_state_is_left_out(store):
        yield Finding(
            "The store has no state, since release 0.1 did not know openpi's DROID layout. `egopipe convert "
            f"--force` takes it from {' and '.join(vocabulary.DROID_STATE)}, and leaves out "
            f"{vocabulary.DROID_SPARE_CAMERA}. `state: []` says that none is wanted.",
            kind="missing_values",
            subject="state",
        )
