"""Paths as people type them, and writing a file so that readers see all of it or none."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def user_path(path: str | os.PathLike[str]) -> Path:
    """Every path from a user goes through here. No shell expands the ``~`` in code, or in ``--flag=~/x``."""
    return Path(os.path.expanduser(path))


def check_regular(path: Path) -> None:
    """Raise OSError unless ``path`` is a regular file or absent. A FIFO would block a rank, and a device be lost."""
    if path.exists() and not path.is_file():
        kind = "a folder" if path.is_dir() else "a pipe, a socket or a device"
        raise OSError(f"{path} is {kind}. Name a regular file.")


def check_writable(path: str | os.PathLike[str]) -> None:
    """Raise OSError if ``replacing(path)`` is bound to fail. It creates nothing, so call it before long work."""
    check_regular(path := user_path(path))
    if path.exists() and not os.access(path, os.W_OK):
        raise PermissionError(f"{path} is read-only. Make it writable, or name another file.")
    folder = next(parent for parent in Path(os.path.realpath(path)).parents if parent.exists())
    if not folder.is_dir():
        raise NotADirectoryError(f"{folder} is not a folder. Move it away, or name another path.")
    if not os.access(folder, os.W_OK | os.X_OK):
        raise PermissionError(f"the folder {folder} is read-only. Make it writable, or name another path.")


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a path to write to, which takes the place, mode and owner of ``path`` once the block succeeds."""
    check_writable(path)
    target = Path(os.path.realpath(user_path(path)))
    target.parent.mkdir(parents=True, exist_ok=True)
    # In a private folder, nobody can read the draft before it has the target's mode.
    with tempfile.TemporaryDirectory(prefix=".mc2-", dir=target.parent) as folder:
        draft = Path(folder, target.name)
        yield draft
        with draft.open("rb") as written:
            os.fsync(written.fileno())
        with suppress(OSError):  # the file is new, or the file system has no modes, or it is not ours to give away
            shutil.copymode(target, draft)
            os.chown(draft, -1, target.stat().st_gid)
            os.chown(draft, target.stat().st_uid, -1)
        draft.replace(target)
