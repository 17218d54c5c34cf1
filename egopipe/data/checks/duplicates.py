"""Note duplicate episodes. They cannot spoil a score, since the split keeps twins on one side."""

from collections.abc import Iterator

from egopipe.base.text import some
from egopipe.data.checks.finding import Finding, exclusion
from egopipe.data.checks.profile import Profile
from egopipe.data.twins import listed_twins

DUPLICATE = "duplicate"


def duplicates(profiles: list[Profile]) -> Iterator[Finding]:
    """Yield a note on the groups of twins, which suggests keeping the longest of each."""
    if not (groups := listed_twins({each.id: each.signature for each in profiles})):
        return
    copies = [episode for group in groups for episode in group[1:]]
    equations = (" = ".join([*group[:4], "..."] if len(group) > 4 else group) for group in groups)
    text = (
        f"{len(copies):,} episode{'s are duplicates' if copies[1:] else ' is a duplicate'}, with the same "
        f"actions as another, or their mirror image: {some(equations, 12)}. Each lies on its twin's side of "
        f"the split. To keep one of each, set {exclusion(copies)}."
    )
    yield Finding(text, DUPLICATE, copies)
    yield Finding("", "has a copy", [group[0] for group in groups])
