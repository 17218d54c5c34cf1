import errno
import fcntl
import os

from egopipe.base.files import copy


def test_publishing_copies_where_the_file_system_cannot_clone(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EOPNOTSUPP, "no clones here")

    monkeypatch.setattr(fcntl, "ioctl", refuse)
    (tmp_path / "a").write_text("model")
    copy(tmp_path / "a", tmp_path / "b")
    assert ((tmp_path / "b").read_text(), (tmp_path / "b").stat().st_nlink) == ("model", 1)


def test_publishing_moves_no_bytes_itself_where_the_file_system_clones(tmp_path, monkeypatch):
    def clone(target, request, source):
        assert request == 0x40049409  # FICLONE, from linux/fs.h
        os.write(target.fileno(), b"a clone of " + os.read(source, 99))

    monkeypatch.setattr(fcntl, "ioctl", clone)
    (tmp_path / "a").write_text("model")
    copy(tmp_path / "a", tmp_path / "b")
    assert (tmp_path / "b").read_text() == "a clone of model"
