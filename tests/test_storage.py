import os

import pytest

from mtgraph import storage


@pytest.mark.parametrize("atomic", [storage.atomic_file, storage.atomic_folder])
def test_a_killed_writers_leftover_is_removed_and_a_live_writers_is_not(tmp_path, atomic):
    path, killed = tmp_path / "out[1]", tmp_path / ".out[1].0123abcd.partial"
    with atomic(path) as live:
        killed.touch()
        for leftover in (killed, live):
            os.utime(leftover, (0, 0))
        with atomic(path):
            assert live.exists() and not killed.exists()
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("atomic", [storage.atomic_file, storage.atomic_folder])
def test_a_failed_write_leaves_what_was_there(tmp_path, atomic):
    (tmp_path / "out").write_text("earlier")
    with pytest.raises(ZeroDivisionError), atomic(tmp_path / "out"):
        _ = 1 / 0
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


@pytest.mark.parametrize("mode", [0o500, 0o750])
@pytest.mark.parametrize("atomic", [storage.atomic_file, storage.atomic_folder])
def test_what_is_replaced_keeps_its_mode_and_is_never_more_public(tmp_path, atomic, mode):
    with atomic(path := tmp_path / "out"):
        pass
    path.chmod(mode)
    with atomic(path) as partial:
        assert partial.stat().st_mode & 0o077 == mode & 0o077
    assert path.stat().st_mode & 0o777 == mode
