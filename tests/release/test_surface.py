"""Each command, flag, config key and Python name that a release's manual shows is still there."""

import re

# What CHANGELOG.md lists as removed, as patterns of the offers that `scripts/surface.py` prints.
REMOVED = [
    r"flag: egopipe profile --again",
    r"flag: egopipe clean --yes",
    r"python: egopipe\.ModelSettings\.(?!(name|build|run_defaults|camera_places|without_dropout)\b)",
    r"python: egopipe\.PolicyModel\.(adapted|own_rates)\b",
]


def names_in(text):
    names = set(re.findall(r"(?<![\w/.-])egopipe(?:\.\w+)+", text))
    for module, imported in re.findall(r"from (egopipe[\w.]*) import (\([^)]*\)|[\w, ]+)", text):
        names |= {f"{module}.{part.split()[0]}" for part in imported.strip("()").split(",") if part.strip()}
    return names


def manual_of(release, project):
    """Return the text of the release's docs and Snakefile, and of what its `init` writes."""
    release.egopipe("init", cwd=project)
    files = [release.tree / "README.md", release.tree / "Snakefile", *release.tree.glob("docs/*.md")]
    files += [path for path in project.rglob("*") if path.is_file()]
    return "\n".join(file.read_text(encoding="utf-8") for file in files)


def words_in_code(manual):
    """Return the flags in the manual's code, and the words of the code that is not a command."""
    pieces = re.findall(r"^```.*?^```|`[^`\n]+`", manual, re.MULTILINE | re.DOTALL)
    others = [piece for piece in pieces if not piece.startswith(("```sh", "```text", "`egopipe "))]
    return {*re.findall(r"--[\w-]+", " ".join(pieces)), *re.findall(r"\w+", " ".join(others))}


def is_shown(offer, names, words):
    """Return whether the manual shows the offer. Its generated reference shows every config key."""
    kind, _, what = offer.partition(": ")
    if kind == "flag":
        return set(re.findall(r"--[\w-]+", what)) <= words
    if re.search(r"at position ([3-9]|\d\d)", what):
        return False  # the manuals give later arguments by name
    if kind == "python" and what not in names:
        members_and_parameters = re.findall(r"[.(]([a-zA-Z]\w*)", what)[1:]
        return set(members_and_parameters) <= words
    return True


def test_all_that_the_manual_showed_is_still_there_and_needs_nothing_new(release, today, tmp_path):
    manual = manual_of(release, tmp_path)
    names, words = names_in(manual), words_in_code(manual)
    old, new = (version.script("surface.py", *names, cwd=tmp_path) for version in (release, today))
    shown = {offer for offer in old["offers"] if is_shown(offer, names, words)}

    # One of each kind, so that a search which finds nothing cannot pass.
    assert {
        "command: egopipe train",
        "flag: egopipe serve --no-ema",
        "flag: egopipe export --format VALUE = lerobot",
        "key: runs.*.model for pi05: mode = lora",
        "__all__: open_store",
        "python: egopipe.load_policy().infer(noise=)",
        "python: egopipe.layout.packaged_project",
        "python: egopipe.images.resize",
    } <= shown

    promised = {offer for offer in shown if not re.match("|".join(REMOVED), offer)}
    gone = sorted(promised - {*new["offers"], *new["hidden"]})
    assert not gone, "\n".join([f"The manual of {release.name} shows these, and they are gone:", *gone])
    newly_required = [
        f"{owner}: {name}"
        for owner, required in old["requires"].items()
        if owner in promised or owner.startswith("key: ")
        for name in new["requires"].get(owner, ())
        if name not in required
    ]
    assert newly_required == []
