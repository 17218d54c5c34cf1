import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from egopipe import InputError, TokenLoader


@pytest.fixture
def counting(tmp_path):
    """A file in which every token is its own position."""
    np.arange(1000, dtype=np.uint16).tofile(tmp_path / "train.bin")
    return tmp_path / "train.bin"


def starts(batches):
    return [inputs[:, 0].tolist() for inputs, _ in batches]


@settings(max_examples=40)
@given(
    seq_len=st.integers(1, 40),
    spare=st.integers(1, 200),
    batch_size=st.integers(1, 9),
    seed=st.integers(0, 99),
    dtype=st.sampled_from(["u1", "<u2", ">u2", "u4", "i8"]),
)
def test_batches_equal_plain_slices(seq_len, spare, batch_size, seed, dtype):
    ids = np.random.default_rng(seed).permutation(seq_len + spare)
    batches = list(TokenLoader(ids.astype(dtype), seq_len, batch_size, seed, steps=12))
    assert len(batches) == 12
    for inputs, targets in batches:
        firsts = [ids.tolist().index(first) for first in inputs[:, 0].tolist()]
        assert inputs.tolist() == [ids[first : first + seq_len].tolist() for first in firsts]
        assert targets.tolist() == [ids[first + 1 : first + seq_len + 1].tolist() for first in firsts]
        assert inputs.dtype == targets.dtype == torch.int64
        assert inputs.view(-1).shape == targets.view(-1).shape == (batch_size * seq_len,)


def test_an_epoch_has_no_overlap_and_the_next_cuts_elsewhere(counting):
    loader = TokenLoader(counting, 16, 8)
    epochs = [torch.cat([targets for _, targets in loader]).flatten().tolist() for _ in range(200)]
    assert all(len(set(targets)) == len(targets) > 1000 - 2 * 16 for targets in epochs)
    assert set().union(*epochs) == set(range(1, 1000))


def test_ranks_split_the_batch_and_resuming_is_exact(counting):
    whole = starts(TokenLoader(counting, 16, 8, steps=30))
    ranks = [starts(TokenLoader(counting, 16, 8, steps=30, rank=rank, world_size=2)) for rank in range(2)]
    assert [first + second for first, second in zip(*ranks, strict=True)] == whole
    assert starts(TokenLoader(counting, 16, 8, start_step=17, steps=30)) == whole[17:]
    assert starts(TokenLoader(counting, 16, 8, seed=1, steps=30)) != whole


def test_masking_targets_leaves_the_inputs_alone(counting):
    inputs, targets = next(iter(TokenLoader(counting, 16, 8)))
    targets[:] = -100
    assert inputs.min() >= 0


def test_wide_ids_come_from_a_bare_file_or_a_npy_file(tmp_path):
    ids = np.arange(70_000, 70_005, dtype=np.uint32)
    ids.tofile(tmp_path / "wide.bin")
    np.save(tmp_path / "wide.npy", ids)
    for loader in (
        TokenLoader(tmp_path / "wide.bin", 4, dtype="uint32"),
        TokenLoader(tmp_path / "wide.npy", 4),
    ):
        assert [targets.tolist() for _, targets in loader] == [[ids[1:].tolist()]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "Cannot read"),
        (b"", "is empty"),
        (bytes(32), "holds 16 tokens.*needs 17"),
        (bytes(101), "101 bytes.*uint16"),
        (b"\x93NUMPY\x01\x00", "not a whole .npy"),
        (np.zeros(99, np.float32), "float32"),
        (np.zeros((9, 99), np.int32), r"\(9, 99\)"),
        (np.array([{}] * 99), "not a whole .npy"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, content, message):
    path = tmp_path / "tokens.npy"
    if isinstance(content, bytes):
        path.write_bytes(content)
    elif content is not None:
        np.save(path, content)
    with pytest.raises(InputError, match=message) as caught:
        TokenLoader(path, 16)
    assert str(path) in str(caught.value)


def test_another_device_gets_int64_of_the_same_shape(counting):
    inputs, targets = next(iter(TokenLoader(counting, 16, 8, device="meta")))
    for tensor in (inputs, targets):
        assert (tensor.is_meta, tensor.dtype, tensor.shape, tensor.is_contiguous()) == (
            True,
            torch.int64,
            (8, 16),
            True,
        )


@pytest.mark.gpu
def test_cuda_batches_equal_the_hosts(counting):
    on_host, on_device = (list(TokenLoader(counting, 16, 8, steps=20, device=d)) for d in ("cpu", "cuda"))
    assert on_device[0][0].is_cuda
    torch.testing.assert_close(on_device, on_host, check_device=False)
