"""Writing a folder of files that only make sense together, and never over anybody else's."""

import json
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import safetensors.torch
from torch import Tensor

from mc2.core.files import check_writable, replacing
from mc2.hf.checkpoint import read_json

MARKER, _VERSION = "mc2_export.json", 1


def check_target(folder: Path, kind: str, names: Sequence[str]) -> set[str]:
    """The files of an earlier export of this kind, or an error if writing ``names`` would lose anything else."""
    check_writable(folder / MARKER)
    present = {name for name in os.listdir(folder) if not name.startswith(".")} if folder.exists() else set()
    if not present:
        return set()
    marker = read_json(folder / MARKER) if MARKER in present else {}
    if marker.get("version") != _VERSION or marker.get("kind") != kind:
        raise ValueError(f"{folder} is not empty, and is no {kind} that mc2 wrote. Name a new or an empty folder.")
    ours = present.intersection(marker.get("files", ()))
    if foreign := (present - ours).intersection(names):
        raise ValueError(f"mc2 did not write {folder / min(foreign)}. Move it away, or name another folder.")
    for name in ours:
        check_writable(folder / name)
    return ours


@contextmanager
def writing(folder: Path, kind: str, names: Sequence[str]) -> Iterator[dict[str, Path]]:
    """A draft for each name. The folder changes only once all are written, and the first, its config, comes last."""
    old = check_target(folder, kind, names)
    with ExitStack() as stack:
        drafts = {name: stack.enter_context(replacing(folder / name)) for name in (*names, MARKER)}
        drafts[MARKER].write_text(json.dumps({"version": _VERSION, "kind": kind, "files": names}, indent=2) + "\n")
        yield drafts
        config = names[0]
        # Cut off while its files change places, the folder must not load as a mixture of old and new.
        if config in old and (len(names) > 2 or (folder / config).read_bytes() != drafts[config].read_bytes()):
            (folder / config).unlink()
        for name in old.difference(names):
            (folder / name).unlink()


def save_tensors(tensors: dict[str, Tensor], drafts: dict[str, Path], name: str, metadata: dict[str, str]) -> None:
    try:
        safetensors.torch.save_file(tensors, drafts[name], {"format": "pt"} | metadata)
    except safetensors.SafetensorError as error:
        raise OSError(f"cannot write {name}: {error}") from error
    shutil.copymode(drafts[MARKER], drafts[name])  # safetensors ignores the umask
