"""The limits on a config's text, and the values that JSON cannot hold."""

import json
from pathlib import Path

import pytest
import yaml

from egopipe import InputError
from egopipe.config.yaml_text import MAX_DEPTH, parse_yaml, read_yaml, typed_scalars


def chain(first, link, length):
    """Anchors, each of which uses the one before wherever `link` has an @."""
    links = (f"a{n + 1}: &a{n + 1} {link.replace('@', f'*a{n}')}" for n in range(length))
    return "\n".join([f"a0: &a0 {first}", *links])


REFUSED = {
    "aliases of aliases": (chain("[x, x]", "[@, @, @, @]", 20), "line 9: .* over 200,000 values"),
    "merges of merges": (chain("{k: 1}", "{<<: [@, @, @, @]}", 14), "over 200,000 values"),
    "aliases of a long text": (chain("x" * 9000, "[@, @, @, @]", 4), "1,000,000 characters"),
    "nesting": ("a: " + "[" * 5000 + "]" * 5000, "line 1: .* 32 levels"),
    "nesting through aliases": (chain("[x]", "[@]", 2000), "line 31: .* 32 levels"),
    "a list in itself": ("a: 1\nb: &b [*b]", "line 2: an alias stands inside its own anchor"),
    "a merge of itself": ("a: &a {<<: *a}", "inside its own anchor"),
    "a long text": ("a: " + "x" * 20_000, "over 10,000 characters"),
    "a long alias": ("a: *" + "x" * 20_000, "undefined alias"),
    "a long integer": ("a: " + "9" * 5000, "too long for a number"),
    "an overflow": ("a: 1e999", "'1e999' is not a finite number"),
    "nan": ("a: !!float .nan", "not a finite number"),
    "a bad integer": ("a: !!int x", "'x' is not a valid !!int"),
    "an empty integer": ("a: !!int ''", "'' is not a valid !!int"),
    "a bad float": ("a: !!float x", "not a valid !!float"),
    "a bad switch": ("a: !!bool maybe", "not a valid !!bool"),
    "a list as an integer": ("a: !!int [1]", "expected a scalar"),
    "bytes": ("a: !!binary aGk=", "'!!binary'.*remove the tag"),
    "a set": ("a: !!set {x}", "'!!set'"),
    "pairs": ("a: !!omap [x: 1]", "'!!omap'"),
    "a timestamp": ("a: !!timestamp 2026-01-01", "'!!timestamp'"),
    "a lone surrogate": (r'a: "\ud800"', r"holds '\\ud800'"),
    "NUL in a key": (r'"a\0": 1', r"holds '\\x00'"),
    "NUL in a Windows path": (r'a: "D:\001"', "single quotes"),
    "an escape past Unicode": (r'a: "\UFFFFFFFF"', "out of range"),
    "a large file": ("#" * 2_000_001, "over 2 MB"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_is_short_and_names_the_file_and_the_cause(name):
    text, cause = REFUSED[name]
    with pytest.raises(InputError, match=f"^c.yaml.*{cause}") as refusal:
        parse_yaml(text, "c.yaml")
    assert len(str(refusal.value)) < 400


def test_an_endless_file_is_not_read_to_its_end():
    with pytest.raises(InputError, match="over 2 MB"):
        read_yaml(Path("/dev/zero"))


def test_what_is_within_the_limits_reads_as_in_pyyaml():
    runs = "".join(f"r{n}: {{<<: *base, seed: !!int '{n}'}}\n" for n in range(300))
    deepest = "[" * (MAX_DEPTH - 1) + "]" * (MAX_DEPTH - 1)
    text = f"deep: {deepest}\nbase: &base {{lr: &lr 0.5, ids: [a, !!str 1]}}\nagain: *lr\n{runs}"
    assert parse_yaml(text, "c.yaml") == yaml.safe_load(text)


def test_json_with_an_emoji_reads_as_json():
    values = {"task": "wave \N{WAVING HAND SIGN}", "lr": 1e-5}
    assert parse_yaml(json.dumps(values), "c.json") == values


@pytest.mark.parametrize(
    ("text", "cause"), [("&a [*a]", "32 levels"), (chain("[x, x]", "[@, @, @, @]", 20), "200,000 values")]
)
def test_snakemakes_overrides_have_the_same_limits(text, cause):
    with pytest.raises(InputError, match=f"--config: .*{cause}"):
        typed_scalars({"runs": yaml.safe_load(text)})
