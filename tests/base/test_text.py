import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from egopipe.base.text import decode


@given(st.text("ab 1,.\n\x81é€ß\u2212µ°走😀"))
@example("move to x = \u22121.5")
@example('<?xml version="1.0" encoding="koi8-r"?> é')
def test_valid_utf_8_always_wins(text):
    assert decode(text.encode()) == text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_what_windows_saves(encoding):
    assert decode("café, 5 €\r\n".encode(encoding)) == "café, 5 €\r\n"
