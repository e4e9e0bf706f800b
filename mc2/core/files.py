"""Paths from users, and atomic writes: a reader sees the whole new file or the old one."""

import fcntl
import os
import shutil
import tempfile
import zlib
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
    """Raise OSError if ``replacing(path)`` is sure to fail. It creates nothing, so call it before long work."""
    check_regular(path := user_path(path))
    if path.exists() and not os.access(path, os.W_OK):
        raise PermissionError(f"{path} is read-only. Make it writable, or name another file.")
    parents = Path(os.path.realpath(path)).parents
    if any(parent.name in ("blobs", "snapshots") and parent.parent.name.startswith("models--") for parent in parents):
        raise PermissionError(f"{path} is in the Hugging Face Hub's cache, or links into it. Name another path.")
    folder = next(parent for parent in parents if parent.exists())
    if not folder.is_dir():
        raise NotADirectoryError(f"{folder} is not a folder. Move it away, or name another path.")
    if not os.access(folder, os.W_OK | os.X_OK):
        raise PermissionError(f"the folder {folder} is read-only. Make it writable, or name another path.")


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a path to write to, which takes the place, mode and owner of ``path`` once the block succeeds."""
    check_writable(path)
    target = Path(os.path.realpath(user_path(path)))
    with drafting(target) as folder:
        yield folder / target.name
        put_in_place(folder / target.name, target)


@contextmanager
def drafting(target: Path, alone: bool = False) -> Iterator[Path]:
    """Yield an empty folder beside ``target``. First remove such folders that a killed process left behind.

    ``alone`` raises OSError if another process is still writing ``target``.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    prefix = f".mc2-{zlib.crc32(os.fsencode(target.name)):08x}-"
    own = Path(tempfile.mkdtemp(prefix=prefix, dir=target.parent))
    try:
        with (own / "new").open("wb") as lock:
            with suppress(OSError):  # on a file system without locks, no other writer's folder is removed
                fcntl.flock(lock, fcntl.LOCK_EX)
                (own / "new").rename(own / "lock")  # only now, so that a free lock always means a dead writer
            others = [x.parent for x in target.parent.glob(f"{prefix}*/lock") if x.parent.name != own.name]
            if [other for other in others if _remove_unless_live(other)] and alone:
                raise OSError(f"another process is writing to {target.parent}. Wait for it, or name another folder.")
            (own / "drafts").mkdir(0o700)  # nobody can read a draft before it has the target's mode
            yield own / "drafts"
    finally:
        _remove(own)


def _remove_unless_live(folder: Path) -> bool:
    """Returns whether its writer still runs. The system frees a lock when the process ends, in any way."""
    try:
        with (folder / "lock").open("r+b") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    _remove(folder)
    return False


def _remove(folder: Path) -> None:
    shutil.rmtree(folder / "drafts", ignore_errors=True)  # before the lock, in case this process is killed too
    shutil.rmtree(folder, ignore_errors=True)


def put_in_place(draft: Path, target: Path) -> None:
    """The draft gets the name, mode and owner of ``target``. Another hard link to that keeps the old content."""
    with draft.open("rb") as written:
        os.fsync(written.fileno())
    with suppress(OSError):  # the file is new, or the file system has no modes, or we may not change its owner
        shutil.copymode(target, draft)
        os.chown(draft, -1, target.stat().st_gid)
        os.chown(draft, target.stat().st_uid, -1)
    draft.replace(target)
