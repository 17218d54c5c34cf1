"""The example of "Adding a stage" in docs/architecture.md, applied to a copy of the source."""

import json
import os
import re
import shutil
import textwrap

import pytest

from tests.support.files import ROOT
from tests.support.projects import rules_in


def insert(file, before, text):
    source = file.read_text()
    assert source.count(before) == 1
    file.write_text(source.replace(before, text + before))


@pytest.fixture
def extended(tmp_path):
    """The environment of a process that runs egopipe with the page's stage."""
    source = tmp_path / "source"
    for folder in ("egopipe", "workflow"):
        shutil.copytree(ROOT / folder, source / folder)
    page = (ROOT / "docs/architecture.md").read_text().partition("## Adding a stage")[2]
    blocks = map(textwrap.dedent, re.findall(r"```python\n(.*?) *```", page, re.DOTALL))
    code = {re.match(r"# ([\w/.]+)", block)[1]: block for block in blocks}

    runs, table = "egopipe/config/runs.py", "egopipe/stages/table.py"
    insert(source / runs, "class RunConfig(", code.pop(runs))
    insert(source / runs, "    evaluate: Eval", f"    {re.search('Add `(.*?)`', page)[1]}\n")
    insert(source / table, '    "trial": Stage(', code.pop(table))
    (source / "egopipe/stages/size").mkdir()
    for name, text in {"egopipe/stages/size/__init__.py": "", **code}.items():
        (source / name).write_text(text)
    rule = (source / "workflow/rules/evaluate.smk").read_text().replace("evaluate", "size")
    rule = re.sub(r".*eval\.html.*\n", "", rule).replace("eval.json", "size.json")
    (source / "workflow/rules/size.smk").write_text(rule)
    return {"PYTHONPATH": os.pathsep.join([str(source), os.environ.get("PYTHONPATH", "")])}


@pytest.mark.slow
def test_the_documented_stage_works_everywhere_without_another_edit(small, extended, no_report):
    def egopipe(*arguments):
        return small.run("egopipe", *arguments, env=extended)

    def snakemake():
        return rules_in(small.run("snakemake", "--cores=1", "results/small/size.json", env=extended))

    small.say("train", "--run=small")
    model, result = (small.root / "results/small" / name for name in ("model.ckpt", "size.json"))
    size = model.stat().st_size
    small.edit("runs.small.size", {"unit": 2})
    assert snakemake() == {"size"}
    assert json.loads(result.read_text()) == {"size": size / 2}
    assert f'size is {size / 2}.","mood":"open"' in (small.root / "results/site.js").read_text()
    assert re.findall(r"^size (\w+) +(.*)", egopipe("status"), re.MULTILINE) == [("small", "up to date")]
    assert [entry["size"] for entry in json.loads(egopipe("runs", "--run=small", "--json"))] == [size / 2]

    small.edit("runs.small.train.steps", 3)
    small.edit("sweeps.one", {"run": "small", "grid": {"train.lr": [0.01]}})
    egopipe("train", "--run=small")
    assert not result.exists()
    egopipe("sweep", "--name=one")
    (point,) = json.loads((small.root / "results/sweeps/one/result.json").read_text())["points"]
    trained = small.root / "results/sweeps/one" / point["runs"][0]["model_file"]
    assert point["size"] == trained.stat().st_size / 2
