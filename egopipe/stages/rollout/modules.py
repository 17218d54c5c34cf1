"""Find the project's own Python files that an environment uses, without running them."""

import ast
import re
from collections.abc import Iterator
from pathlib import Path

_NAMES_A_MODULE = re.compile(r"(?:\./)?([^\W\d]\w*)(?:[.:/][\w.:/]*)?")


def project_modules(module: str) -> list[Path]:
    """Return the files of a module in the current folder, and of all others there that it imports.

    A package counts whole. Text such as "goals.reach:Goal" counts as an import, since entry points,
    `import_module` and `sys.path` name their code so.
    """
    found: set[Path] = set()
    waiting = _files_of(module.partition(".")[0])
    while waiting:
        if (file := waiting.pop()) not in found:
            found.add(file)
            for name in set(_names_used(file)):
                waiting += _files_of(name)
    return sorted(found)


def _files_of(name: str) -> list[Path]:
    """Return the files of a top-level module or package."""
    if not name.isidentifier():
        return []
    return [*Path().glob(f"{name}.py"), *Path(name).rglob("*.py")]


def _names_used(file: Path) -> Iterator[str]:
    """Yield the top-level names that a file imports or mentions."""
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):  # importing it reports that
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (each.name.partition(".")[0] for each in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            named = _NAMES_A_MODULE.fullmatch(node.value[:200])
            # A folder of data, such as "results", is not searched.
            if named and (any(Path().glob(f"{named[1]}.py")) or any(Path(named[1]).glob("*.py"))):
                yield named[1]
