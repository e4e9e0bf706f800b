"""A rate limit on the loopback of a private network namespace, so that CPU ranks have a transfer worth hiding."""

import argparse
import os
import re
import shutil
import subprocess
import sys
from typing import NamedTuple

import torch.distributed as dist

from mc2.core.errors import Mc2RuntimeError

_OUTER_NAMESPACE = "MC2_OUTER_NETNS"
_PATH = os.pathsep.join((os.environ.get("PATH", os.defpath), "/usr/sbin", "/sbin"))
_UNITS = {"kbit": 1e3, "mbit": 1e6, "gbit": 1e9}
_PACKAGES = {"unshare": "util-linux", "ip": "iproute2", "tc": "iproute2"}


class Link(NamedTuple):
    """A rate in bits a second, or the time that a transfer should take as a share of its matmul's."""

    rate: float | None = None
    ratio: float | None = None


def parse_link(text: str) -> Link:
    match = re.fullmatch(r"(\d*\.?\d+)\s*(x|[kmg]bit)(/s)?", text.strip().lower())
    if not match or float(match[1]) == 0:
        raise argparse.ArgumentTypeError(
            f"must be a rate such as 1gbit or 500mbit, or a ratio such as 0.75x, not {text!r}"
        )
    return Link(ratio=float(match[1])) if match[2] == "x" else Link(rate=float(match[1]) * _UNITS[match[2]])


def is_private() -> bool:
    outer = os.environ.get(_OUTER_NAMESPACE)
    return outer is not None and outer != os.readlink("/proc/self/ns/net")


def enter_private_namespace(command: list[str]) -> None:
    """Replace this process with ``python -m mc2 <command>`` in a new namespace, or exit with what is missing."""
    if is_private():
        _run("ip", "link", "set", "lo", "up")
        return
    for tool, package in _PACKAGES.items():
        if not shutil.which(tool, path=_PATH):
            sys.exit(f"mc2 bench: --link needs Linux and its `{tool}` command. Install {package}, or drop --link.")
    for probe, lack in (
        (["true"], "unprivileged user and network namespaces. Allow them (in Docker: --cap-add SYS_ADMIN)"),
        (_limit_command(1e9), "the kernel's tbf queue. Load it with `modprobe sch_tbf`"),
    ):
        try:
            _run("unshare", "-rn", *probe)
        except RuntimeError as error:
            sys.exit(f"mc2 bench: --link needs {lack}, or drop --link. ({error})")
    environment = {_OUTER_NAMESPACE: os.readlink("/proc/self/ns/net"), "GLOO_SOCKET_IFNAME": "lo", "PATH": _PATH}
    os.execvpe("unshare", ["unshare", "-rn", sys.executable, "-m", "mc2", *command], os.environ | environment)


def set_rate(rate: float | None) -> None:
    """Limit all ranks' traffic together to ``rate`` bits a second, or lift the limit. Every rank calls this."""
    if not is_private():
        raise Mc2RuntimeError("refusing to limit a loopback that is not in a private network namespace.")
    dist.barrier()
    if dist.get_rank() == 0:
        _run(*(_limit_command(rate) if rate else ["tc", "qdisc", "replace", "dev", "lo", "root", "pfifo"]))
    dist.barrier()


def _limit_command(rate: float) -> list[str]:
    return f"tc qdisc replace dev lo root tbf rate {rate:.0f}bit burst 512kb latency 2s".split()


def _run(*command: str) -> None:
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PATH": _PATH}, check=False)
    if done.returncode:
        raise Mc2RuntimeError(f"`{' '.join(command)}` said: {done.stderr.strip()}")
