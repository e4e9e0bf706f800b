"""Sending a side tensor while a fused operator runs, on a second communicator of the same ranks.

An operator works in its communicator's buffer, outside the stream that orders that communicator's collectives. So no
collective may be in flight there. One on another communicator may, as when MindSpeed runs its operators with
``--overlap-grad-reduce``. Every rank starts the side tensor first, and neither transfer waits for the other.
"""

import uuid
import weakref
from collections.abc import Callable

import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from mc2.backends import reference
from mc2.backends.ascend.limits import agreements, hccl_backend, vendor
from mc2.core import collectives
from mc2.core.call import SharedCall

# HCCL allocates twice this. It holds 65,536 tokens at LoRA rank 128, and a larger transfer goes in several steps.
_BUFFER_MIB = 16

# By global ranks, so that groups of the same ranks share one. torch owns each, and destroys it with all other groups.
_second_groups: weakref.WeakValueDictionary[tuple[int, ...], ProcessGroup] = weakref.WeakValueDictionary()


def why_exposed(call: SharedCall) -> str:
    """Why the side tensors must arrive before the operator starts, or "" if they need not. The ranks have agreed."""
    return agreements[call.group].second_communicator_refusal or ""


def start(call: SharedCall, side_tensor: Tensor) -> Callable[[], Tensor]:
    """Call this before the operator, and the function that it gives after the operator."""
    if why_exposed(call):
        return reference.start(call, side_tensor, async_op=False)
    return reference.start(call._replace(group=_second_group(call)), side_tensor, async_op=True)


def _second_group(call: SharedCall) -> ProcessGroup:
    ranks = tuple(dist.get_process_group_ranks(call.group))
    group = _second_groups.get(ranks)
    if group is None or group not in dist.distributed_c10d._world.pg_map:
        group = _second_groups[ranks] = _new_group(call, ranks)
    return group


def _new_group(call: SharedCall, ranks: tuple[int, ...]) -> ProcessGroup:
    """A collective of these ranks alone.

    ``dist.new_group`` needs every rank of the job, and other pipeline stages are busy elsewhere. With
    ``use_local_synchronization`` it names the group by how many groups a rank is in, and hangs if that differs.
    """
    c10d = dist.distributed_c10d
    backend, store = c10d._world.pg_map[call.group]
    # A new name each time, because the store may still hold the address of an earlier communicator.
    name = collectives.share(f"mc2_{uuid.uuid4().hex}", call.group, call.device)[0]
    options = vendor()._C._distributed_c10d.ProcessGroupHCCL.Options()
    options.hccl_config = {"hccl_buffer_size": _BUFFER_MIB}
    timeout = hccl_backend(call.group).options._timeout
    group, _ = c10d._new_process_group_helper(
        len(ranks), call.group.rank(), list(ranks), backend, store, name, backend_options=options, timeout=timeout
    )
    c10d._world.pg_group_ranks[group] = {rank: index for index, rank in enumerate(ranks)}
    return group
