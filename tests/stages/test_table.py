"""What holds for every row of the table of stages."""

import subprocess
import sys
from pathlib import Path

from tests.support.files import ROOT


def test_planning_any_stage_imports_no_numerical_library():
    """`status` and the Snakefile resolve these names."""
    script = """
import pkgutil, sys
from egopipe.stages.table import STAGES
for stage in STAGES.values():
    for name in filter(None, (stage.plan, stage.command, stage.metrics, stage.trials)):
        assert callable(pkgutil.resolve_name(name))
print(*sys.modules)
"""
    modules = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "egopipe.stages.train.step" in modules
    assert not modules & {"numpy", "torch", "jax", "av"}


def test_help_imports_every_command_but_neither_the_engine_nor_the_config():
    script = "import sys, egopipe.cli; print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "egopipe.stages.train.command" in modules
    assert not modules & {"egopipe.plan.steps", "pydantic"}


def test_no_import_cycle_even_with_the_imports_for_types(tmp_path):
    """import-linter leaves those out for all contracts or for none, and the layers need them left out."""
    setting, project = "exclude_type_checking_imports = true\n", (ROOT / "pyproject.toml").read_text()
    assert setting in project
    (config := tmp_path / "pyproject.toml").write_text(project.replace(setting, ""))
    linter = Path(sys.executable).with_name("lint-imports")
    command = [linter, f"--config={config}", "--contract=acyclic", "--no-cache"]
    linted = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert "1 kept, 0 broken" in linted.stdout, linted.stdout + linted.stderr
