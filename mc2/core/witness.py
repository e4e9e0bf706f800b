"""A small process beside each rank, which says where the rank is when the rank cannot.

A stuck rank may hold the GIL, and a watchdog or a launcher ends it without running any Python. So the rank writes each
place into shared memory (see ``places.py``), and the witness reads it there. This file also runs as that process, and
imports only the standard library.
"""

import contextlib
import mmap
import select
import signal
import socket
import struct
import sys
import time

# By default this signal is ignored, so it harms no launcher or data loader that gets it too.
SIGNAL = signal.SIGURG

PLACE = struct.Struct("qdq112s184s")
"""A transfer's number, the time, its rows, its layer, and its description with {} for the rows."""
SLOTS = 2048  # the latest places. A host does not run further ahead of its device
MEMORY_SIZE = SLOTS * PLACE.size
Memory = mmap.mmap | bytearray

_PAUSE = 0.2  # seconds of silence that end a dump of the stacks


def last_place(memory: Memory, before: float = float("inf")) -> str | None:
    """The last place that was entered before that time."""
    places = [place for place in PLACE.iter_unpack(bytes(memory)) if place[0] and place[1] <= before]
    if not places:
        return None
    number, entered, rows, *texts = max(places)
    layer, description = (text.rstrip(b"\0").decode(errors="replace") for text in texts)
    description = description.replace("{}", str(rows))
    return f"transfer {number}, {time.time() - entered:.0f} s ago: {layer or 'an unnamed layer'}, {description}"


def sentence(rank: int, event: str, memory: Memory) -> str:
    place = last_place(memory)
    return f"rank {rank} {event}. " + (f"It last entered {place}." if place else "It has entered no transfer.")


def _watch(rank: int, memory: Memory, channel: socket.socket) -> None:
    """The rank's ``faulthandler`` writes its stacks to the channel. The channel closes when the rank ends."""
    signals, wakeup = socket.socketpair()
    wakeup.setblocking(False)
    signal.set_wakeup_fd(wakeup.fileno())
    # A scheduler sends these to every process of a job, and may then kill them all at once.
    for number in (SIGNAL, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    for number in (signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)

    while True:
        stacks, received, has_ended = _listen(channel, signals)
        event = "was stopped" if has_ended else "was told to stop" if signal.SIGTERM in received else "was asked"
        lines = [f"mc2: {sentence(rank, event, memory)}"]
        lines += [f"[rank{rank}]: {line}" for line in stacks.decode(errors="replace").splitlines() if line]
        for line in lines:  # one write for each, so that the ranks' lines do not mix
            sys.stderr.buffer.write(f"{line}\n".encode())
            sys.stderr.buffer.flush()
        if has_ended:
            return
        with contextlib.suppress(OSError):
            channel.send(b"?", socket.MSG_DONTWAIT)  # if the rank can run Python, it adds where its device is


def _listen(channel: socket.socket, signals: socket.socket) -> tuple[bytes, bytes, bool]:
    """The stacks, our own signals, and whether the rank has ended. What comes together gets one answer."""
    stacks = received = b""
    while ready := select.select([channel, signals], [], [], _PAUSE if stacks or received else None)[0]:
        if signals in ready:
            received += signals.recv(64)
        if channel in ready:
            data = b""
            with contextlib.suppress(ConnectionError):
                data = channel.recv(65536)
            if not data:
                return stacks, received, True
            stacks += data
    return stacks, received, False


if __name__ == "__main__":
    _watch(int(sys.argv[1]), mmap.mmap(int(sys.argv[2]), MEMORY_SIZE), socket.socket(fileno=0))
