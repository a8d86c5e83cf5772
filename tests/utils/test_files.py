import errno
from pathlib import Path

import pytest

from tp_mtlasso.errors import ArgumentError, FileError
from tp_mtlasso.utils.files import writing_atomically


@pytest.fixture
def target(tmp_path):
    path = tmp_path / "model"
    path.write_text("old")
    return path


def contents(folder):
    return {file.name: file.read_text() for file in folder.iterdir()}


def test_a_file_changes_only_once_its_draft_is_complete(target):
    with writing_atomically(str(target)) as draft:
        draft.write_text("new")
        draft.with_name("side").write_text("weights")
        assert target.read_text() == "old"
    assert contents(target.parent) == {"model": "new", "side": "weights"}


@pytest.mark.parametrize(
    ("fault", "raised"),
    [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(errno.ENOSPC, "No space"), FileError)],
)
def test_a_failed_write_leaves_only_the_previous_file(target, fault, raised):
    with pytest.raises(raised), writing_atomically(target) as draft:
        draft.write_text("half")
        raise fault
    assert contents(target.parent) == {"model": "old"}


def test_side_files_are_taken_back_if_the_last_move_fails(target, monkeypatch):
    move = Path.replace

    def refuse_the_model(source, destination):
        if source.name == "model":
            raise PermissionError("in use")
        return move(source, destination)

    monkeypatch.setattr(Path, "replace", refuse_the_model)
    with pytest.raises(FileError, match="in use"), writing_atomically(target) as draft:
        draft.write_text("new")
        draft.with_name("side").write_text("weights")
    assert contents(target.parent) == {"model": "old"}


def test_links_and_permissions_survive(target):
    target.chmod(0o640)
    link = target.with_name("latest")
    link.symlink_to(target)
    with writing_atomically(link) as draft:
        draft.write_text("new")
    assert link.is_symlink()
    assert (target.read_text(), target.stat().st_mode & 0o777) == ("new", 0o640)


def test_a_bad_path_is_refused_before_any_work(tmp_path):
    for path, error, cause in [
        (tmp_path, FileError, "is a folder"),
        (tmp_path / "absent" / "model", FileError, "no folder"),
        (None, ArgumentError, "string or a Path"),
    ]:
        with pytest.raises(error, match=cause), writing_atomically(path):
            pytest.fail("the work began")
