"""The few things that differ between NPUs, GPUs and CPUs."""

import contextlib
import platform
import re
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

DIST_BACKEND = {"npu": "hccl", "cuda": "nccl", "cpu": "gloo"}


def accelerators() -> tuple[str, int]:
    """This machine's kind of accelerator and their number, or ``("cpu", 0)``."""
    with contextlib.suppress(ImportError):
        from torch_npu import npu  # `import torch_npu` would accept any folder of that name

        if npu.is_available():
            return "npu", npu.device_count()
    if torch.cuda.is_available():
        return "cuda", torch.cuda.device_count()
    return "cpu", 0


def is_npu(device: torch.device) -> bool:
    return device.type == "npu"


def transfer_device() -> torch.device:
    """Where a tensor must be for the default group to move it."""
    for device_type, backend in DIST_BACKEND.items():
        if device_type != "cpu" and backend in dist.get_backend_config():
            return torch.device(device_type, torch.get_device_module(device_type).current_device())
    return torch.device("cpu")


def hardware_name(device: torch.device) -> str:
    if device.type != "cpu":
        return torch.get_device_module(device.type).get_device_name(device)
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    return model[1] if model else platform.machine()


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.get_device_module(device.type).synchronize(device)


def line_up(group: ProcessGroup | None, device: torch.device) -> None:
    """Return once every rank is here and this rank's device is idle."""
    dist.all_reduce(torch.zeros(1, device=device), group=group)
    synchronize(device)
