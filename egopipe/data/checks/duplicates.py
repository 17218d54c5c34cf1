"""Note duplicate episodes. They cannot spoil a score, since the split keeps twins on one side."""

from collections import defaultdict
from collections.abc import Iterator

from egopipe.base.text import some
from egopipe.data.checks.finding import Finding, exclusion
from egopipe.data.checks.profile import Profile
from egopipe.data.twins import twin_groups

DUPLICATE = "duplicate"


def duplicates(profiles: list[Profile]) -> Iterator[Finding]:
    """Yield a note on the groups of twins, which suggests keeping the longest of each."""
    by_group = defaultdict(list)
    for each, group in zip(profiles, twin_groups([each.signature for each in profiles]), strict=True):
        by_group[group].append(each)
    twins = (sorted(group, key=lambda each: -each.length) for group in by_group.values() if len(group) > 1)
    if not (groups := [[each.id for each in group] for group in twins]):
        return
    copies = [episode for group in groups for episode in group[1:]]
    equations = (" = ".join([*group[:4], "..."] if len(group) > 4 else group) for group in groups)
    text = (
        f"{len(copies):,} episode{'s are duplicates' if copies[1:] else ' is a duplicate'}, with the same "
        f"actions as another: {some(equations, 12)}. Each lies on its twin's side of the split. To keep one "
        f"of each, set {exclusion(copies)}."
    )
    yield Finding(text, DUPLICATE, copies)
    yield Finding("", "has a copy", [group[0] for group in groups])
