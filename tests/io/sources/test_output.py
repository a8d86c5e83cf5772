"""Only files that a command wrote are ever replaced or removed."""

import hashlib
import json
import subprocess
import sys

import pytest

from tp_mtlasso.errors import FileError
from tp_mtlasso.io.sources.output import OutputFolder


def write(path, files, command="prune", **keywords):
    with OutputFolder.open(path, command, force=True) as output:
        fill(output.draft, files)
        return output.publish(**keywords)


def fill(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def contents(folder):
    files = (x for x in folder.rglob("*") if x.is_file() and not x.name.endswith("-files.json"))
    return {file.relative_to(folder).as_posix(): file.read_text() for file in files}


def test_a_second_run_replaces_its_own_files_and_no_others(tmp_path):
    mine = {"notes.txt": "mine", ".git/HEAD": "mine", "stage/mine": "mine"}
    fill(out := tmp_path / "out", mine)
    write(out, {"model": "first", "int8": "first", "stage/config": "first"})
    write(out, {"table": "compared"}, "compare")
    write(out, {"table": "compared again"}, "compare")
    assert contents(out)["model"] == "first"
    write(out, {"model": "second"})
    assert contents(out) == mine | {"model": "second", "table": "compared again"}
    assert list(tmp_path.iterdir()) == [out]


def test_a_file_that_the_user_has_edited_is_the_users(tmp_path):
    write(out := tmp_path / "out", {"model": "first", "config": "first"})
    (out / "config").write_text("edited")
    with (
        OutputFolder.open(out, "prune", force=True) as output,
        pytest.raises(FileError, match="holds config"),
    ):
        output.check_names(["model", "config"])
    write(out, {"model": "second"})
    assert contents(out) == {"model": "second", "config": "edited"}


@pytest.mark.parametrize("mine", ["stage/config", "stage"])
def test_results_go_beside_a_folder_where_they_would_replace_a_users_file(mine, tmp_path):
    fill(out := tmp_path / "out", {mine: "mine"})
    publication = write(out, {"stage/config": "ours"})
    assert publication.folder == tmp_path / "out-2" and publication.is_diverted
    assert publication.conflicts == ("stage/config",)
    assert contents(tmp_path) == {f"out/{mine}": "mine", "out-2/stage/config": "ours"}


def test_earlier_results_stay_if_they_are_not_to_be_replaced(tmp_path):
    write(tmp_path / "out", {"model": "whole"})
    write(tmp_path / "out", {"model": "interrupted"}, replace=False)
    assert contents(tmp_path) == {"out/model": "whole", "out-2/model": "interrupted"}


def test_a_list_cannot_reach_outside_its_folder(tmp_path):
    fill(tmp_path, {"elsewhere/file": "mine", "out/notes": ""})
    (tmp_path / "out/link").symlink_to(tmp_path / "elsewhere")
    names = ["../elsewhere/file", "link/file", str(tmp_path / "elsewhere/file")]
    listed = [(name, hashlib.sha256(b"mine").hexdigest()) for name in names]
    (tmp_path / "out/.tp-mtlasso-prune-files.json").write_text(json.dumps(listed))
    write(tmp_path / "out", {"model": "ours"})
    assert (tmp_path / "elsewhere/file").read_text() == "mine"


@pytest.mark.parametrize("exists", [False, True])
def test_a_later_run_clears_the_draft_of_a_killed_run_but_not_of_a_running_one(exists, tmp_path):
    script = (
        "import sys, pathlib; from tp_mtlasso.io.sources.output import OutputFolder\n"
        "with OutputFolder.open(pathlib.Path(sys.argv[1]), 'prune', force=False) as output:\n"
        "    (output.draft / 'weights').touch(); print(flush=True); input()"
    )
    out, pipe = tmp_path / "out", subprocess.PIPE
    if exists:
        out.mkdir()
    with subprocess.Popen([sys.executable, "-c", script, out], stdin=pipe, stdout=pipe) as other:
        other.stdout.readline()
        with OutputFolder.open(out, "prune", force=False):
            assert len(list(tmp_path.rglob("weights"))) == 1
        other.kill()
        other.wait()
    with OutputFolder.open(out, "prune", force=False):
        assert not list(tmp_path.rglob("weights"))
    assert list(tmp_path.rglob("*")) == [out] * exists
