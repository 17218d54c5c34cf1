"""Find the files of a user's own environment or model, or of a plug-in, without running them."""

import ast
import os
import re
import sys
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from types import ModuleType

_NAMES_A_MODULE = re.compile(r"(?:\./)?([^\W\d]\w*)(?:[.:/][\w.:/]*)?")
_QUOTED = re.compile(r"""(?<=["'}])[\w./ -]{1,200}(?=["'])""")
_SCENES, _MESHES = (
    (".xml", ".mjcf", ".urdf", ".xacro", ".sdf", ".usda"),
    (".usd", ".obj", ".stl", ".dae", ".msh"),
)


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


def package_modules(module: ModuleType) -> dict[str, Path]:
    """Return the files of the package that holds an imported module, by their import paths.

    Unless it is an ordinary installed package, the user's other modules that it imports count too.
    """
    file, top = Path(module.__file__ or ""), module.__name__.partition(".")[0]
    depth = module.__name__.count(".") + hasattr(module, "__path__")
    own = {file.name: file}
    if depth:  # the folder may have another name than the package
        folder = file.parents[depth - 1]
        own = {str(top / each.relative_to(folder)): each for each in folder.rglob("*.py")}
    return own if _is_installed(file) else project_modules(top, file.parents[depth]) | own


def scene_files(modules: Mapping[str, Path], options: str = "") -> dict[str, Path]:
    """Return the scenes and meshes that these modules or `options` name, and those that the scenes name.

    A simulator opens them in native code, so they are found by the quoted texts: a file's name or its ending,
    beside the file that quotes it, in the project's folder, or in a folder that it quotes too.
    """
    found: dict[Path, None] = {}
    waiting = [
        (Path(), options),
        *((file.parent, file.read_text(errors="replace")) for file in modules.values()),
    ]
    while waiting:
        beside, text = waiting.pop()
        quoted = sorted({part for each in _QUOTED.findall(text) for part in (each, each.lstrip("/"))})
        named = [each for each in quoted if each.lower().endswith((*_SCENES, *_MESHES))]
        homes = [home / part for home in (beside, Path()) for part in ("", *quoted)] if named else []
        for folder, name in product(filter(Path.is_dir, homes), named):
            is_an_ending = name[0] in "._" and "/" not in name  # as in f"{task}.xml"
            for file in sorted(folder.glob(f"*{name}")) if is_an_ending else [folder / name]:
                if file.is_file() and file.resolve() not in found:
                    found[file.resolve()] = None
                    if file.suffix.lower() in _SCENES:
                        waiting.append((file.parent, file.read_text(errors="replace")))
    return {os.path.relpath(file): file for file in found}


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
    if _is_installed(file):
        return None
    return file.parents[1] if spec.submodule_search_locations else file.parent


def _is_installed(file: Path) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(file.parts)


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
