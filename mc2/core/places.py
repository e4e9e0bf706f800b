"""Where this rank is: each transfer is noted as it is entered, so that a hang names its place. Nothing communicates."""

import contextlib
import faulthandler
import mmap
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from time import time
from typing import Any
from weakref import ref

import torch
import torch.distributed as dist

from mc2.core import flight_recorder, witness
from mc2.core.call import BackendPlan, SharedCall
from mc2.core.errors import Mc2Error
from mc2.core.log import global_rank, logger

_UNDECIDED = BackendPlan("not yet chosen")
_MOST_DESCRIPTIONS, _MOST_RANKS_LISTED = 4096, 8
_pack, _SIZE, _SLOTS = witness.PLACE.pack_into, witness.PLACE.size, witness.SLOTS

_memory: witness.Memory = bytearray(witness.MEMORY_SIZE)  # shared, once there is a witness
_count = 0
_failed_at: int | None = None
_descriptions: dict[tuple[Any, ...], bytes] = {}
_has_started = False
_witness: "_Witness | None" = None


def enter(layer: str, description: bytes, rows: int) -> None:
    global _count
    _count = count = _count + 1
    _pack(_memory, count % _SLOTS * _SIZE, count, time(), rows, layer.encode(), description)


def approach(layer: str, call: SharedCall) -> None:
    """The ranks may meet before a call has a plan: to check it, tune it, or vote. Entering it keeps this number."""
    global _count
    enter(layer, description(call, _UNDECIDED), call.rows)
    _count -= 1


def description(call: SharedCall, plan: BackendPlan) -> bytes:
    """What stays the same for calls of one kind."""
    key = plan, call.kind, ref(call.group)
    if (known := _descriptions.get(key)) is None:
        if len(_descriptions) >= _MOST_DESCRIPTIONS:
            _descriptions.clear()
        direction = "backward" if call.is_backward else "forward"
        known = _descriptions[key] = f"{direction}, {call.describe('{}')}{_members(call)}, path {plan}".encode()
        if len(call.shards) > 1:
            start_witness()
    return known


def _members(call: SharedCall) -> str:
    try:
        ranks = [str(rank) for rank in dist.get_process_group_ranks(call.group)]
    except (KeyError, ValueError):  # a group that torch.distributed did not make
        return ""
    return f" ({' '.join(ranks if len(ranks) <= _MOST_RANKS_LISTED else [*ranks[:2], '...', ranks[-1]])})"


def failed(error: RuntimeError) -> None:
    """A transport raises only RuntimeErrors. The error goes on unchanged, since callers catch it by its type."""
    global _failed_at
    if _failed_at != _count and not isinstance(error, Mc2Error | torch.OutOfMemoryError):
        _failed_at = _count
        _say("failed in a transfer")


def _say(event: str) -> None:
    logger.error("%s", witness.sentence(_rank(), event, _memory))
    _say_where_the_device_is()


def _say_where_the_device_is() -> None:
    """An accelerator's host runs ahead, so the transfer that hangs can lie before the last one entered."""
    if oldest := flight_recorder.oldest_unfinished():
        place = witness.last_place(_memory, before=oldest.issued)
        when = f"It was issued in or after {place}." if place else "It is older than the transfers that mc2 remembers."
        logger.error("rank %d has not finished %s. %s", _rank(), oldest.name, when)


def _rank() -> int:
    return _witness.rank if _witness else global_rank()


def start_witness() -> None:
    """Once in a process. A job does not depend on it."""
    global _has_started, _memory, _witness
    if _has_started:
        return
    _has_started = True
    try:
        with tempfile.TemporaryFile(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None) as file:
            file.write(_memory)  # on a full disk this raises, where a write to the mapping would crash
            file.flush()
            _memory = mmap.mmap(file.fileno(), len(_memory))
            _witness = _Witness(file.fileno())
    except (OSError, RuntimeError) as error:
        logger.warning("rank %d cannot name its place on a signal, or when it is killed: %s", global_rank(), error)


class _Witness:
    """The rank's end of ``witness.py``."""

    def __init__(self, memory_file: int) -> None:
        self.rank = global_rank()
        threading._register_atexit(_at_exit)  # type: ignore[attr-defined]  # multiprocessing's children skip atexit
        self._channel, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable or "", "-I", "-S", witness.__file__, str(self.rank), str(memory_file)],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                pass_fds=[memory_file],
                start_new_session=True,  # torchrun kills a rank's whole process group
            )
        # A handler in C, which needs no GIL. One that the script installs later simply replaces it.
        if not _is_handled(witness.SIGNAL):
            faulthandler.register(witness.SIGNAL, self._channel.fileno())
        threading.Thread(target=self._answer, name="mc2 witness", daemon=True).start()

    def _answer(self) -> None:
        with contextlib.suppress(OSError):
            while self._channel.recv(64):
                _say_where_the_device_is()

    def dismiss(self) -> None:
        self._process.kill()
        self._process.wait()

    def let_go(self) -> None:
        """In a forked child, such as a data loader's. It must not keep the channel open, nor write to it."""
        with open(os.devnull, "wb") as nowhere:  # the signal's handler stays, since it may by now be the script's
            os.dup2(nowhere.fileno(), self._channel.fileno(), inheritable=False)
        _inherited.append(self)


_inherited: list[_Witness] = []  # kept, so that no other file gets the descriptor to which that handler writes


def _is_handled(number: int) -> bool:
    """Also by native code, or by ``faulthandler``, which ``signal.getsignal`` does not see."""
    with contextlib.suppress(OSError):
        if caught := re.search(r"SigCgt:\s*(\w+)", Path("/proc/self/status").read_text()):
            return bool(int(caught[1], 16) >> (number - 1) & 1)
    return callable(signal.getsignal(number))


def dismiss_witness() -> None:
    """Before an intended exit, which the witness could not tell from a kill."""
    if _witness is not None:
        _witness.dismiss()


def _at_exit() -> None:
    # An uncaught error may be the time-out of a transfer that mc2 does not make, such as a pipeline's.
    if _witness is not None and hasattr(sys, "last_value") and _count and _failed_at != _count:
        _say("ended with an error")
    dismiss_witness()


def _after_fork() -> None:
    global _count, _failed_at, _has_started, _memory, _witness
    if _witness is not None:
        _witness.let_go()
    if _has_started:
        _count, _failed_at, _has_started, _memory, _witness = 0, None, False, bytearray(witness.MEMORY_SIZE), None
        _descriptions.clear()


os.register_at_fork(after_in_child=_after_fork)
