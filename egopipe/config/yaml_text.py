"""YAML without its traps: `3e-4` is a number, `007` and `2026-01-01` are text, and keys cannot repeat."""

import re
from typing import Any

import yaml

from egopipe.base.errors import InputError

_TAG = "tag:yaml.org,2002:"
_PLAIN_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9]*)",
    "float": r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE]))([eE][-+]?[0-9]+)?",
    "merge": r"<<",
}


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers = {  # noqa: RUF012
        None: [(_TAG + kind, re.compile(f"(?:{pattern})$")) for kind, pattern in _PLAIN_SCALARS.items()]
    }

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        first_line: dict[str, int] = {}
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise yaml.MarkedYAMLError(problem="a key must be a plain name", problem_mark=key.start_mark)
            if key.value in first_line:
                problem = f"the key {key.value!r} is already set on line {first_line[key.value]}"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            first_line[key.value] = key.start_mark.line + 1
            if key.tag != _TAG + "merge":
                key.tag = _TAG + "str"
        return node


def parse_yaml(text: str | bytes, origin: str) -> Any:
    """Bytes may be UTF-8 or UTF-16, with or without a byte-order mark for the former."""
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        remedy = "Indent with spaces, not tabs." if "\\t" in str(error.problem) else "Correct the YAML there."
        raise InputError(f"{origin}{line}: {error.problem}. {remedy}") from None
    except yaml.YAMLError as error:
        raise InputError(
            f"{origin} is not UTF-8 text ({str(error).splitlines()[0]}). Save it as UTF-8."
        ) from None


def typed_scalars(value: Any) -> Any:
    """Read numbers, switches and nulls out of the strings that Snakemake's `--config` makes of them."""
    if isinstance(value, dict):
        return {str(key): typed_scalars(item) for key, item in value.items()}
    if isinstance(value, list):
        return [typed_scalars(item) for item in value]
    kinds = ("null", "bool", "int", "float")
    if isinstance(value, str) and any(re.fullmatch(_PLAIN_SCALARS[kind], value) for kind in kinds):
        return parse_yaml(value, "--config")
    return value
