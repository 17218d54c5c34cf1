import pytest

from egopipe.base.errors import InputError
from egopipe.stages.compare.abtest.rollouts import compare_rollouts, read_rollouts


def outcomes(a, of_a, b, of_b):
    return {"a": [True] * a + [False] * (of_a - a), "b": [True] * b + [False] * (of_b - b)}


def test_intervals_are_the_published_ones():
    """The worked example for Newcombe's method: 56 of 70 against 48 of 80."""
    found = compare_rollouts(outcomes(48, 80, 56, 70))
    assert found["difference"] == pytest.approx({"mean": 0.2, "low": 0.0524, "high": 0.3339}, abs=1e-4)
    assert found["verdict"] == "better"


def test_a_rate_has_wilsons_interval():
    found, z = compare_rollouts(outcomes(0, 10, 10, 10)), 1.959964
    assert (found["a"]["low"], found["a"]["high"]) == pytest.approx((0, z**2 / (10 + z**2)))


@pytest.mark.parametrize(
    ("counts", "verdict"),
    [((18, 20, 8, 20), "worse"), ((14, 20, 12, 20), "inconclusive"), ((0, 3, 3, 3), "inconclusive")],
)
def test_verdicts(counts, verdict):
    assert compare_rollouts(outcomes(*counts))["verdict"] == verdict


@pytest.mark.parametrize(
    "content",
    [
        b"arm,success\na,1\nb,0\na,0\n",
        b"Pen, June\r\n\r\nnote;Success ;Arm\r\n\xe9t\xe9;1,0;A\r\n;;\r\nx;0,0;B\r\ny;0;A\r\n",
        "arm\tsuccess\na\tTRUE\nb\tFALSE\na\tFALSE".encode("utf-16"),
        '\ufeff"arm","success",notes\na,yes,"fell, twice"\nb,no\na, failure,\n,,then lunch\n'.encode(),
    ],
)
def test_files_as_people_save_them(tmp_path, content):
    (tmp_path / "r.csv").write_bytes(content)
    assert read_rollouts(tmp_path / "r.csv") == {"a": [True, False], "b": [False]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("arm,success\na,1\n\nb,17\n", "Line 4 .* '17' in the column 'success'"),
        ("arm,success\na,1\nb\n", "Line 3 .* '' in the column 'success'"),
        ("arm,success\nbaseline,1\n", "Line 2 .* 'baseline' in the column 'arm'"),
        ("arm,success\na,1\n", "no rollout of arm b"),
        ("policy,ok\na,1\n", "no header"),
        ("", "no header"),
    ],
)
def test_mistakes_are_named(tmp_path, text, message):
    (tmp_path / "r.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read_rollouts(tmp_path / "r.csv")


def test_a_stray_quotation_mark_loses_no_rollouts(tmp_path):
    (path := tmp_path / "a.csv").write_text('arm,success,note\na,1,\nb,1,"slipped\nb,0,\n')
    with pytest.raises(InputError, match=r"Line 3 of .* opens a quotation mark"):
        read_rollouts(path)


def test_outcomes_as_numpy_writes_them(tmp_path):
    (path := tmp_path / "a.csv").write_text("arm,success\na,1.000e+00\nb,0.000E+00\n")
    assert read_rollouts(path) == {"a": [True], "b": [False]}
