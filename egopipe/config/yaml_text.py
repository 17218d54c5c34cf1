"""Reads and writes YAML safely: `3e-4` is a number, `007` and `2026-01-01` are text, and keys cannot
repeat."""

import math
import re
import reprlib
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from egopipe.base.errors import InputError

MAX_BYTES = 2_000_000
MAX_DEPTH = 32
MAX_VALUES = 200_000
MAX_CHARACTERS = 1_000_000
MAX_TEXT_LENGTH = 10_000
MAX_NUMBER_LENGTH = 100

_TAG = "tag:yaml.org,2002:"
_PLAIN_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9]*)",
    "float": r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE]))([eE][-+]?[0-9]+)?",
    "merge": r"<<",
}
_NOT_TEXT = re.compile("|".join(_PLAIN_SCALARS[kind] for kind in ("null", "bool", "int", "float")))
_JSON_TAGS = {_TAG + kind for kind in (*_PLAIN_SCALARS, "str", "seq", "map")}
_TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep", "Check its brackets and indentation."
_TOO_LARGE = (
    f"with its aliases written out it has over {MAX_VALUES:,} values or {MAX_CHARACTERS:,} characters",
    "Shorten it, or use fewer aliases within aliases.",
)

_quoting = reprlib.Repr()
_quoting.maxlevel, _quoting.maxstring = 2, 80
brief = _quoting.repr
"""Returns a value's `repr` for a message, with long text and long lists shortened."""


class _YamlError(yaml.MarkedYAMLError):
    def __init__(self, mark: Any, problem: str, remedy: str) -> None:
        super().__init__(problem=problem, problem_mark=mark, note=remedy)


class _Extent(NamedTuple):
    """The size of a YAML node with its aliases expanded."""

    values: int
    characters: int
    depth: int


class _Loader(yaml.SafeLoader):
    """A loader that allows only JSON's types, and limits the document's size with its aliases expanded."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        None: [(_TAG + kind, re.compile(f"(?:{pattern})$")) for kind, pattern in _PLAIN_SCALARS.items()]
    }

    def __init__(self, text: str | bytes) -> None:
        super().__init__(text)
        self._extents: dict[yaml.Node, _Extent] = {}
        self._values = self._characters = self._depth = self._deepest = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()
        if isinstance(event, yaml.AliasEvent):
            node: Any = super().compose_node(parent, index)
            if node not in self._extents:
                raise _YamlError(event.start_mark, "an alias stands inside its own anchor", "Remove it.")
            self._add(self._extents[node], event.start_mark)
            return node

        values, characters, deepest = self._values, self._characters, self._deepest
        self._deepest = 0
        self._add(_Extent(1, len(getattr(event, "value", "")), 1), event.start_mark)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        if event.anchor:
            self._extents[node] = _Extent(
                self._values - values, self._characters - characters, self._deepest - self._depth
            )
        self._deepest = max(self._deepest, deepest)
        return node

    def _add(self, extent: _Extent, mark: Any) -> None:
        """Add a node's size to the document's, and raise if that passes a limit."""
        self._values += extent.values
        self._characters += extent.characters
        self._deepest = max(self._deepest, self._depth + extent.depth)
        if self._deepest > MAX_DEPTH:
            raise _YamlError(mark, *_TOO_DEEP)
        if self._values > MAX_VALUES or self._characters > MAX_CHARACTERS:
            raise _YamlError(mark, *_TOO_LARGE)

    def compose_scalar_node(self, anchor: Any) -> yaml.ScalarNode:
        node = super().compose_scalar_node(anchor)
        if len(node.value) > MAX_TEXT_LENGTH:
            problem = f"{brief(node.value)} has over {MAX_TEXT_LENGTH:,} characters"
            raise _YamlError(node.start_mark, problem, "Shorten it, or close its quotes.")
        # JSON escapes an emoji as two surrogates, which PyYAML leaves apart.
        node.value = node.value.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
        if found := re.search("[\0\ud800-\udfff]", node.value):
            problem = f"{brief(node.value)} holds {found[0]!r}, which no name or text can"
            raise _YamlError(node.start_mark, problem, "In single quotes a backslash is only a backslash.")
        return node

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        tag = node.tag.replace(_TAG, "!!")
        if node.tag not in _JSON_TAGS:
            problem = f"could not determine a constructor for the tag {brief(tag)}"
            raise _YamlError(
                node.start_mark, problem, "A config holds only what JSON can, so remove the tag."
            )
        if not isinstance(node, yaml.ScalarNode):
            return super().construct_object(node, deep)
        remedy = "Correct it, or put it in quotes and without a tag if it is text."
        if tag in ("!!int", "!!float") and len(node.value) > MAX_NUMBER_LENGTH:
            raise _YamlError(node.start_mark, f"{brief(node.value)} is too long for a number", remedy)
        try:
            value = super().construct_object(node, deep)
        except (ValueError, LookupError):
            raise _YamlError(node.start_mark, f"{brief(node.value)} is not a valid {tag}", remedy) from None
        if isinstance(value, float) and not math.isfinite(value):
            raise _YamlError(node.start_mark, f"{brief(node.value)} is not a finite number", remedy)
        return value

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        first_line: dict[str, int] = {}
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise yaml.MarkedYAMLError(problem="a key must be a plain name", problem_mark=key.start_mark)
            if key.value in first_line:
                problem = f"the key {brief(key.value)} is already set on line {first_line[key.value]}"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            first_line[key.value] = key.start_mark.line + 1
            if key.tag != _TAG + "merge":
                key.tag = _TAG + "str"
        return node


def read_yaml(path: Path) -> Any:
    """Parse a YAML file. It reads only up to the size limit, since the path may name a huge file by
    mistake."""
    with path.open("rb") as file:
        return parse_yaml(file.read(MAX_BYTES + 1), str(path))


def parse_yaml(text: str | bytes, origin: str) -> Any:
    """Parse YAML, with `origin` as its name in errors. Bytes may be UTF-8, or UTF-16 with a byte-order
    mark."""
    if len(text) > MAX_BYTES:
        raise InputError(f"{origin} has over {MAX_BYTES // 10**6} MB, too much for a config. Check the path.")
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = str(error.problem)
        remedy = "Indent with spaces, not tabs." if "'\\t'" in problem else "Correct the YAML there."
        if error.problem_mark and re.search("[\n:-] *\xa0", error.problem_mark.buffer or ""):
            remedy = "It has no-break spaces, as text copied from a page does. Type ordinary ones."
        raise InputError(f"{origin}{line}: {problem[:300]}. {error.note or remedy}") from None
    except yaml.YAMLError as error:
        raise InputError(
            f"{origin} is not UTF-8 text ({str(error).splitlines()[0]}). Save it as UTF-8."
        ) from None
    except (ValueError, OverflowError):  # PyYAML's scanner, on a number in an escape or a directive
        raise InputError(f"{origin}: a \\U escape or a %YAML line is out of range. Correct it.") from None


def typed_scalars(overrides: Any) -> Any:
    """Convert back the numbers, booleans and nulls that Snakemake's `--config` turned into strings."""
    seen = count(1)

    def typed(value: Any, depth: int) -> Any:
        if depth > MAX_DEPTH or next(seen) > MAX_VALUES:
            raise InputError("--config: {}. {}".format(*(_TOO_DEEP if depth > MAX_DEPTH else _TOO_LARGE)))
        if isinstance(value, dict):
            return {str(key): typed(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list):
            return [typed(item, depth + 1) for item in value]
        if isinstance(value, str) and _NOT_TEXT.fullmatch(value):
            return parse_yaml(value, "--config")
        return value

    return typed(overrides, 1)


def dump_yaml(values: Any) -> str:
    """Write YAML that `parse_yaml` reads back unchanged. Text such as `1e3` is quoted."""

    class Dumper(yaml.SafeDumper):
        def ignore_aliases(self, data: Any) -> bool:
            return True

    Dumper.add_implicit_resolver(_TAG + "float", re.compile(f"(?:{_PLAIN_SCALARS['float']})$"), None)
    return yaml.dump(values, Dumper=Dumper, sort_keys=False, default_flow_style=None, width=110)
