"""Every command, flag, config key and Python name of the release is still there. Additions are welcome."""

import re

import pytest


def names_in(text):
    names = set(re.findall(r"(?<![\w/.-])egopipe(?:\.\w+)+", text))
    for module, imported in re.findall(r"from (egopipe[\w.]*) import (\([^)]*\)|[\w, ]+)", text):
        names |= {f"{module}.{part.split()[0]}" for part in imported.strip("()").split(",") if part.strip()}
    return names


@pytest.fixture(scope="module")
def mentioned(released, tmp_path_factory):
    """The dotted names in the released manual and Snakefile, and in what the released `init` writes."""
    project = tmp_path_factory.mktemp("init")
    released.egopipe("init", cwd=project)
    files = [released.tree / "README.md", released.tree / "Snakefile", *released.tree.glob("docs/*.md")]
    files += [path for path in project.rglob("*") if path.is_file()]
    return set().union(*(names_in(file.read_text(encoding="utf-8")) for file in files))


def test_all_that_the_release_offered_is_still_there_and_needs_nothing_new(
    released, today, mentioned, tmp_path
):
    old, new = (version.script("surface.py", *mentioned, cwd=tmp_path) for version in (released, today))

    # One of each kind, so that a search which finds nothing cannot pass.
    assert {
        "command: egopipe train",
        "flag: egopipe serve --no-ema",
        "flag: egopipe abtest --arm VALUE",
        "flag: egopipe export --format VALUE = lerobot",
        "key: runs.*.model for pi05: mode = lora",
        "__all__: open_store",
        "python: egopipe.load_policy().infer(noise=)",
        "python: egopipe.layout.packaged_project",
        "python: egopipe.images.resize",
        *(f"python: {name}" for name in mentioned),
    } <= set(old["offers"])

    gone = sorted(set(old["offers"]) - set(new["offers"]))
    assert not gone, "\n".join(["The release offered these, and they are gone:", *gone])
    newly_required = [
        f"{owner}: {name}"
        for owner, required in old["requires"].items()
        for name in new["requires"].get(owner, ())
        if name not in required
    ]
    assert newly_required == []
