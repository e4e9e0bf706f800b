"""The limits that the vendor documents for torch_npu's fused operators (docs/ascend.md)."""

import functools
import os
import re
import socket
import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from mc2.core import collectives
from mc2.core.call import ALL_REDUCE, GATHER, MATMUL, SharedCall, dtype_name
from mc2.core.errors import Mc2RuntimeError

LEAST_K, _MOST_K = 256, 65534
# An estimate of what the operators gain over sending the uneven shards directly.
_MOST_PADDED = 1.25
_AIV_BUFFER_MIB = 200  # also HCCL's default
HALF_DTYPES = (torch.float16, torch.bfloat16)
_FP8_BYTES = 16 * 256e6  # the lower of two revisions' limits
_UNLIMITED = float("inf")


class Family(NamedTuple):
    name: str
    group_sizes: tuple[int, ...]
    one_communicator: bool = False
    one_machine: bool = False
    gather_bytes: float = _UNLIMITED  # of the gathered input
    scatter_bytes: float = _UNLIMITED  # of the product before it is scattered


# The vendor gives both volumes as approximate, so each is read in decimal units, the lower reading.
A2 = Family("Atlas A2", (2, 4, 8), one_communicator=True, one_machine=True)
A3 = Family("Atlas A3", (2, 4, 8, 16, 32), scatter_bytes=16 * 256e6)
ASCEND_950 = Family("Ascend 950", (2, 4, 8, 16, 32), gather_bytes=63 * 256e6, scatter_bytes=16 * 256e6)
_FAMILY_OF_SOC = {**dict.fromkeys(range(220, 226), A2), **dict.fromkeys(range(250, 257), A3), 260: ASCEND_950}


@dataclass
class Agreement:
    """What a group's ranks agreed at its first call within the limits. It holds until the group is destroyed."""

    refusal: str | None
    int8_refusal: str | None
    second_communicator_refusal: str | None = None

    @property
    def uses_aiv(self) -> bool:
        """int8 needs the ``aiv`` mode. No document lets two modes share a communicator, so a group keeps to one."""
        return self.int8_refusal is None

    @functools.cached_property
    def global_rank(self) -> int:
        return dist.get_rank()  # too slow to ask in every call


agreements: weakref.WeakKeyDictionary[ProcessGroup, Agreement] = weakref.WeakKeyDictionary()
given_up: weakref.WeakKeyDictionary[ProcessGroup, str] = weakref.WeakKeyDictionary()
"""The groups on which another package's collectives may be in flight at any time, each with its reason."""


def refusal(call: SharedCall) -> str | None:
    """Why the operators cannot take the call, or None. A group's first call within the limits is a collective."""
    if reason := _exceeded_limit(call) or given_up.get(call.group):
        return reason
    agreement = agreements.get(call.group) or _vote(call)
    if agreement.refusal:
        return agreement.refusal
    if call.op == ALL_REDUCE and agreement.uses_aiv:
        return "the group runs the int8 operators, whose mode the all-reduce operator lacks"
    return agreement.int8_refusal if call.quantized == torch.int8 else None


def _exceeded_limit(call: SharedCall) -> str | None:
    if call.compute != MATMUL:
        return "the fused operators take only a plain matmul"
    family, world = soc_family(), len(call.shards)
    if family is None:
        return f"SoC version {vendor().npu.get_soc_version()} has no fused operators"
    if call.dtype not in HALF_DTYPES:
        return f"the operators take float16 or bfloat16, not {dtype_name(call.dtype)}"
    if world not in family.group_sizes:
        return f"the operators take a group size in {family.group_sizes} on {family.name}, not {world}"
    longest = max(call.shards)
    if 0 in (longest, call.k, call.n):
        return "the operators take no empty input"
    if call.op == ALL_REDUCE:
        if not (family is A2 and call.is_prefill):
            return "the all-reduce operator is documented only for the prefill of inference on Atlas A2"
    elif not LEAST_K <= call.k <= _MOST_K:
        return f"the operators take 256 <= k < 65535, not k = {call.k}"
    if longest * world > _MOST_PADDED * sum(call.shards):
        return "padding the shards to the longest would add over a quarter"
    limit = family.gather_bytes if call.op == GATHER else family.scatter_bytes
    if longest * world * call.row_bytes > limit:
        return f"the operator moves at most {limit / 1e9:.1f} GB on {family.name}"
    if call.per_tensor:
        if not hasattr(vendor(), "npu_all_gather_quant_mm"):
            return "this torch_npu has no FP8 operators; they came with release 26.0.0"
        if longest * world * call.row_bytes > _FP8_BYTES:
            return f"the FP8 operators move at most {_FP8_BYTES / 1e9:.1f} GB"
    elif call.quantized:
        if call.quantized != torch.int8:
            return "the FP8 operators document no scale for each token and channel"
        if family is ASCEND_950 or world > 8:
            return "the operators take int8 only on Atlas A2 and A3, with up to 8 ranks"
    if call.has_overlapped_work:
        # This also keeps an operator from sharing its communicator with the gather that is in flight.
        return "the weight gradient's matmul hides this transfer"
    return None


def _vote(call: SharedCall) -> Agreement:
    """The ranks may differ: one can already belong to a group that the others have never seen."""
    family = _FAMILY_OF_SOC[vendor().npu.get_soc_version()]
    live = dist.distributed_c10d._world.pg_map
    taken = family.one_communicator and any(not each.refusal and group in live for group, each in agreements.items())
    is_int8 = call.quantized == torch.int8
    obstacle = _aiv_obstacle(call.group) if is_int8 else "the group began in the operators' 16-bit mode"
    vote = (socket.gethostname(), taken, obstacle, _second_communicator_obstacle())
    machines, anyone_taken, *obstacles = zip(*collectives.share(vote, call.group, call.device), strict=True)
    reason = None
    if family.one_machine and len(set(machines)) > 1:
        reason = f"{family.name} fuses within one machine only, and the group spans {len(set(machines))}"
    elif any(anyone_taken):
        reason = f"{family.name} fuses on one communicator only, and another group has it"
    return agreements.setdefault(call.group, Agreement(reason, *(next(filter(None, each), None) for each in obstacles)))


def one_communicator_mode() -> str | None:
    """In the AIV modes a collective waits for its peers on the cores that another needs, so two at once could hang."""
    mode = os.environ.get("HCCL_OP_EXPANSION_MODE", "")
    return mode if mode.startswith("AIV") else None


def _second_communicator_obstacle() -> str | None:
    if mode := one_communicator_mode():
        return f"HCCL_OP_EXPANSION_MODE={mode} lets no adapter's transfer run beside a fused operator"
    return None


def _aiv_obstacle(group: ProcessGroup) -> str | None:
    torch_npu = vendor()
    if "x1_scale" not in str(torch_npu.npu_all_gather_base_mm.default._schema):
        return "this torch_npu's operators take no int8; it came with release 7.2.0"
    cann = torch_npu.npu.utils.get_cann_version()
    if [int(number) for number in re.findall(r"\d+", cann)[:2]] < [8, 3]:
        return f"the int8 operators need CANN 8.3 or later, not {cann or 'one before 8.1'}"
    config = getattr(getattr(hccl_backend(group), "options", None), "hccl_config", {})
    if int(config.get("hccl_buffer_size") or os.environ.get("HCCL_BUFFSIZE") or _AIV_BUFFER_MIB) < _AIV_BUFFER_MIB:
        return f"the int8 operators need HCCL_BUFFSIZE, or the group's hccl_buffer_size, at {_AIV_BUFFER_MIB} or more"
    return None


def soc_family() -> Family | None:
    return _FAMILY_OF_SOC.get(vendor().npu.get_soc_version())


@functools.cache
def vendor() -> Any:
    try:
        import torch_npu

        _ = torch_npu.npu  # any folder of that name imports
    except (ImportError, AttributeError) as error:
        raise Mc2RuntimeError(
            f"the ascend backend needs torch_npu, which did not import ({error}). "
            "Install it beside CANN, or use backend='auto' (--mc2-backend auto)."
        ) from error
    return torch_npu


def hccl_backend(group: ProcessGroup) -> Any:
    return group._get_backend(_npu_device())


@functools.cache
def _npu_device() -> torch.device:
    # "npu" is torch_npu's name for this device type. The generic name needs no registration.
    return torch.device(torch._C._get_privateuse1_backend_name())
