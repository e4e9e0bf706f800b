"""Paths as people type them, and what a rewritten file keeps."""

import errno
import os
import stat
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

import mc2
from mc2.core import files
from mc2.ops import plan_file
from tests.support.pool import on_ranks
from tests.support.unsharded import Case


def write(path, text="new"):
    with files.replacing(path) as draft:
        draft.write_text(text)


def test_a_rewritten_file_keeps_its_mode_and_its_link(tmp_path):
    file, link = tmp_path / ("x" * 255), tmp_path / "link"
    file.write_text("old")
    file.chmod(0o600)
    link.symlink_to(file)
    with pytest.raises(KeyError), files.replacing(link) as draft:
        draft.write_text("half")
        assert stat.S_IMODE(draft.parent.stat().st_mode) == 0o700
        raise KeyError
    assert file.read_text() == "old"
    write(link)
    assert (file.read_text(), stat.S_IMODE(file.stat().st_mode), link.is_symlink()) == ("new", 0o600, True)
    assert set(tmp_path.iterdir()) == {file, link}


def test_a_killed_writers_draft_is_removed_and_a_live_ones_is_not(tmp_path):
    script = f"""
import runpy, sys
with runpy.run_path({files.__file__!r})["replacing"](sys.argv[1]) as draft:
    draft.write_text("theirs")
    print(draft, flush=True)
    input()
"""
    file, pipes = tmp_path / "file", {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    (users := tmp_path / ".mc2-notes").mkdir()
    with (
        subprocess.Popen([sys.executable, "-c", script, file], **pipes) as killed,
        subprocess.Popen([sys.executable, "-c", script, file], **pipes) as live,
    ):
        drafts = [writer.stdout.readline().strip() for writer in (killed, live)]
        killed.kill()
        killed.wait()
        assert all(map(os.path.exists, drafts))
        write(file)
        assert list(map(os.path.exists, drafts)) == [False, True]
        with pytest.raises(OSError, match="another process is writing"), files.drafting(file, alone=True):
            pass
        live.communicate("\n")
    assert file.read_text() == "theirs"
    assert set(tmp_path.iterdir()) == {file, users}


def test_without_locks_a_file_is_written_and_no_draft_is_taken_for_dead(tmp_path, monkeypatch):
    monkeypatch.setattr(files.fcntl, "flock", mock.Mock(side_effect=OSError(errno.ENOSYS, "no locks")))
    with files.replacing(tmp_path / "file") as draft:
        draft.write_text("slow")
        write(tmp_path / "file")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["slow"]


def test_nothing_is_written_into_the_hubs_cache(tmp_path):
    (blob := tmp_path / "models--a--b" / "blobs" / "123").parent.mkdir(parents=True)
    blob.write_text("old")
    (tmp_path / "link").symlink_to(blob)
    for path in (tmp_path / "link", tmp_path / "models--a--b" / "snapshots" / "456" / "new"):
        with pytest.raises(OSError, match="Hub's cache"):
            write(path)
    assert blob.read_text() == "old"


def test_only_a_regular_file_is_replaced(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    (tmp_path / "link").symlink_to("fifo")
    (tmp_path / "file").touch()
    for name, message in {"fifo": "a pipe", "link": "a pipe", ".": "is a folder", "file/a/b": "not a folder"}.items():
        with pytest.raises(OSError, match=message):
            write(tmp_path / name)
    assert (tmp_path / "link").is_fifo()


@pytest.mark.skipif(os.geteuid() == 0, reason="root may write anywhere")
def test_a_read_only_file_is_not_replaced(tmp_path):
    (tmp_path / "file").touch(0o444)
    (tmp_path / "folder").mkdir(0o555)
    for name in ("file", "folder/new/file"):
        with pytest.raises(PermissionError, match="read-only"):
            write(tmp_path / name)


@on_ranks(2, cpu_only=True)
def test_a_tilde_is_the_home_folder(tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(tmp_path))
        patch.chdir(tmp_path)
        with mc2.turbo_config.override(tune="~/plans.json"), mc2.profile("~/traces"):
            Case("column", trains="").check()
    assert {path.name for path in tmp_path.iterdir()} - {"plans.json.lock"} == {"plans.json", "traces"}
    assert list((tmp_path / "traces").glob("rank*.json"))


@pytest.mark.parametrize("version", ['"1"', "true", "null"])
def test_a_tuning_file_whose_version_is_no_number_is_damaged_and_not_newer(version, tmp_path):
    (tmp_path / "plans.json").write_text(f'{{"version": {version}, "plans": {{}}}}')
    with pytest.raises(ValueError, match=r"damaged.*must be a whole number"):
        plan_file.read(tmp_path / "plans.json", "machine", "shape")


def test_a_writer_of_a_relative_path_does_not_take_itself_for_another(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with files.drafting(Path("folder/file"), alone=True) as drafts:
        assert drafts.is_dir()
