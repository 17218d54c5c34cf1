import os

from egopipe.base import hashes as fingerprint
from egopipe.base.hashes import FileDigests


def test_a_remembered_digest_is_reused_until_the_file_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprint, "_SETTLED_AFTER_NS", -(10**9))
    file, cache = tmp_path / "a", tmp_path / "cache.json"
    file.write_text("one")
    with FileDigests(cache) as digests:
        digests.of_part(file, "part", lambda: "first")
    assert FileDigests(cache).of_part(file, "part", lambda: "second") == "first"

    before = file.stat()
    while file.stat().st_ctime_ns == before.st_ctime_ns:
        file.write_text("two")
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert FileDigests(cache).of_part(file, "part", lambda: "second") == "second"


def test_a_tree_is_its_visible_files_and_survives_a_link_loop(tmp_path):
    (tmp_path / "deep/er").mkdir(parents=True)
    (tmp_path / "deep/er/data").write_text("one")
    first = FileDigests().of_tree(tmp_path)

    (tmp_path / ".DS_Store").write_text("litter")
    (tmp_path / "deep/loop").symlink_to(tmp_path)
    assert FileDigests().of_tree(tmp_path) == first
    (tmp_path / "deep/er/.zarray").write_text("{}")
    assert FileDigests().of_tree(tmp_path) != first


def test_a_folder_that_may_not_be_read_is_named_once(tmp_path, monkeypatch, capsys):
    (tmp_path / "monday").mkdir()
    scandir = os.scandir

    def refusing(path):  # root may read any folder
        if str(path).endswith("monday"):
            raise PermissionError(13, "Permission denied", str(path))
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refusing)
    assert FileDigests().of_tree(tmp_path) == FileDigests().of_tree(tmp_path)
    assert capsys.readouterr().err.count(f"You may not read {tmp_path / 'monday'}") == 1
