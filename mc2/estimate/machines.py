"""The modelled machines. docs/speed.md gives the source of each number."""

from typing import NamedTuple

import torch


class Collective(NamedTuple):
    """Microseconds on 8 ranks."""

    fixed: float
    per_mib: float  # of the whole tensor
    compute_per_mib: float = 0.0  # that it takes from a matmul beside it. Only a measured machine has this


class Device(NamedTuple):
    """All that mc2's rules can know of a machine."""

    type: str
    soc_version: int | None = None  # of an NPU, as torch_npu numbers them
    dtype: torch.dtype = torch.bfloat16


class Machine(NamedTuple):
    name: str
    device: Device
    tflops: float  # of a large matmul, as achieved
    cores: int  # each takes one tile of a matmul at a time
    memory_gb_s: float
    gather: Collective
    scatter: Collective
    all_to_all: Collective
    source: str  # of the collectives' rates, as a sentence
    mesh: bool = False  # a link to each peer, so that a smaller group has fewer; otherwise a switch
    one_queue: bool = False  # CUDA_DEVICE_MAX_CONNECTIONS=1: no kernel starts before an earlier one has
    launch_us: float = 3.0
    measured_on: int | None = None  # the number of ranks, if mc2 bench measured the rates
    operators_hide: float = 0.8  # this share of the shorter of an operator's matmul and its transfer


NODE = 8
"""The ranks of one node. The named machines have no rates for a larger group."""

_A2, _A3, _GPU = Device("npu", 223), Device("npu", 253), Device("cuda")
_ASSUMED = "These are assumed, from 85% of a link of 28 GB/s to each peer."
_THIRD_PARTY = "These fit a third party's table, for a chip that we take to be an A3."
_NVIDIA = "These fit NVIDIA's published tables."
_C = Collective
MACHINES = {
    "a2": Machine("Atlas A2", _A2, 280, 24, 1200, _C(60, 5.5), _C(60, 5.5), _C(60, 5.5), _ASSUMED, mesh=True),
    "a3": Machine("Atlas A3", _A3, 300, 24, 1300, _C(70, 4.0), _C(80, 4.9), _C(30, 6.5), _THIRD_PARTY),
    "a100": Machine("A100", _GPU, 250, 108, 1700, _C(63, 4.5), _C(55, 4.3), _C(42, 4.5), _NVIDIA, one_queue=True),
    "h100": Machine("H100", _GPU, 700, 132, 2800, _C(25, 2.75), _C(27, 2.7), _C(30, 2.9), _NVIDIA, one_queue=True),
}
