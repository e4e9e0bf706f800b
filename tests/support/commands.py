"""Running the mc2 command as a user would."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
MC2 = [sys.executable, "-m", "mc2"]


def start(command, path=(), **environment):
    folders = [*path, ROOT, os.environ.get("PYTHONPATH"), ROOT / "tests/support/quick_start"]
    python_path = os.pathsep.join(map(str, filter(None, folders)))
    return subprocess.Popen(
        list(map(str, command)),
        env={**os.environ, "PYTHONPATH": python_path, **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell's background job ignores it
    )


def finish(process):
    try:
        stdout, stderr = process.communicate(timeout=400)
    finally:
        process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def run(command, path=(), **environment):
    return finish(start(command, path, **environment))


def run_as_ranks(world, command, path=()):
    """Each rank's result, from the environment that torchrun would give it."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": str(world)}
    ranks = [start(command, path, **job, RANK=str(rank), LOCAL_RANK=str(rank)) for rank in range(world)]
    try:
        return [finish(process) for process in ranks]
    finally:
        for process in ranks:
            process.kill()


def succeeded(result):
    assert result.returncode == 0, result.stdout + result.stderr
    return result
