"""Find the user's own Python files that an environment or a model uses, without running them."""

import ast
import re
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

_NAMES_A_MODULE = re.compile(r"(?:\./)?([^\W\d]\w*)(?:[.:/][\w.:/]*)?")


def project_modules(module: str, home: Path = Path()) -> dict[str, Path]:
    """Return the files of a user's module and of the user's others that it imports, by their import paths.

    A package counts whole. Text such as "goals.reach:Goal" counts as an import, since entry points,
    `import_module` and `sys.path` name their code so. Modules are looked for in `home` first.
    """
    found: dict[str, Path] = {}
    waiting, searched = [module.partition(".")[0]], set()
    while waiting:
        if (name := waiting.pop()) in searched or not name.isidentifier():
            continue
        searched.add(name)
        folder = home
        if not (files := _files_of(name, folder)) and (editable := _editable_folder(name)):
            folder, files = editable, _files_of(name, editable)
        for file in files:
            found[str(file.relative_to(folder))] = file
            waiting += _names_used(file, home)
    return found


def _files_of(name: str, folder: Path) -> list[Path]:
    """Return the files of a top-level module or package in a folder."""
    return [*folder.glob(f"{name}.py"), *(folder / name).rglob("*.py")]


def _editable_folder(name: str) -> Path | None:
    """Return the folder of a module that is on `PYTHONPATH` or installed as editable.

    An ordinary installed package gives None, since it changes only with its version.
    """
    if name in sys.stdlib_module_names or name in ("egopipe", "__main__"):
        return None
    if not (spec := find_spec(name)) or not spec.origin or not spec.has_location:
        return None
    file = Path(spec.origin)
    if not {"site-packages", "dist-packages"}.isdisjoint(file.parts):
        return None
    return file.parents[1] if spec.submodule_search_locations else file.parent


def _names_used(file: Path, home: Path) -> Iterator[str]:
    """Yield the top-level names that a file imports, and the modules in `home` that it mentions."""
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):  # importing it reports that
        return
    # A key such as "train" does not mean the user's script train.py.
    keys = {key for node in ast.walk(tree) if isinstance(node, ast.Dict) for key in node.keys}
    keys |= {node.slice for node in ast.walk(tree) if isinstance(node, ast.Subscript)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (each.name.partition(".")[0] for each in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in keys:
            named = _NAMES_A_MODULE.fullmatch(node.value[:200])
            # A folder of data, such as "results", is not searched.
            if named and (any(home.glob(f"{named[1]}.py")) or any((home / named[1]).glob("*.py"))):
                yield named[1]
