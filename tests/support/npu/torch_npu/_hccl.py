"""What HCCL refuses and gloo takes, from torch_npu's ProcessGroupHCCL.cpp and HCCLUtils.cpp."""

import functools
import os

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

from ._rules import ASCEND_950, is_on_cpu, require

_SUMMED = {torch.int8, torch.int16, torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32}
_WIDENED = {torch.bool, torch.uint8}  # torch_npu casts these to int32 for an all-reduce, but not for a reduce-scatter
_MOVED = _SUMMED | _WIDENED | {torch.float64}
_SUMMED_ON_950 = {torch.float64, torch.uint64}
_MOVED_ON_950 = {torch.uint64, torch.float8_e4m3fn, torch.float8_e5m2}
_BITWISE = (dist.ReduceOp.BAND, dist.ReduceOp.BOR, dist.ReduceOp.BXOR)

in_flight = {}
"""The group of each transfer that has been started and not yet awaited."""


class _Work:
    def __init__(self, work, group, arguments):
        self._work, in_flight[self] = work, group
        self.addresses = {x.untyped_storage().data_ptr() for x in tree_leaves(arguments) if isinstance(x, torch.Tensor)}

    def wait(self, *args, **kwargs):
        in_flight.pop(self, None)
        return self._work.wait(*args, **kwargs)

    def __getattr__(self, name):
        return getattr(self._work, name)


def require_free_for_an_operator(group):
    """An operator takes its communicator's buffer, and no stream orders it after that communicator's collectives.

    Those of other communicators may run beside it, but HCCL's manual rules that out for the AIV mode.
    """
    require(group not in in_flight.values(), "a collective is in flight on the operator's communicator")
    _require_alone_in_aiv_mode(group)


def _require_alone_in_aiv_mode(group):
    is_aiv = os.environ.get("HCCL_OP_EXPANSION_MODE") in ("AIV", "AIV_ONLY")
    require(not (is_aiv and set(in_flight.values()) - {group}), "AIV runs no communicators in parallel")


def checked_methods(soc, is_hccl):
    """Replacements for ProcessGroup's collectives, by name. Every function of torch.distributed ends in one."""
    methods = {}
    for name in dir(dist.ProcessGroup):
        words = name.replace("_", "")
        if words.startswith(("allreduce", "reduce")):
            dtypes = _SUMMED | (set() if "scatter" in name else _WIDENED)
            dtypes |= _SUMMED_ON_950 if soc == ASCEND_950 else set()
        elif words.startswith(("allgather", "alltoall", "broadcast", "scatter", "send", "recv")):
            dtypes = _MOVED | (_MOVED_ON_950 if soc == ASCEND_950 else set())
        else:
            continue
        methods[name] = _checked(getattr(dist.ProcessGroup, name), name, dtypes, is_hccl)
    return methods


def _checked(method, name, dtypes, is_hccl):
    @functools.wraps(method)
    def call(group, *args, **kwargs):
        if is_hccl(group):
            _require_alone_in_aiv_mode(group)
            for argument in tree_leaves((args, kwargs)):
                if isinstance(argument, torch.Tensor):
                    require(not is_on_cpu(argument), f"HCCL {name}: no backend type associated with device type cpu")
                    require(argument.dtype in dtypes, f"HCCL {name}: unsupported data type {argument.dtype}")
                elif hasattr(argument, "reduceOp"):
                    require(not any(argument.reduceOp == op for op in _BITWISE), f"HCCL {name}: no bitwise reduction")
            # The tensors of a longer list are copied into one buffer, so they may have any strides.
            for argument in args:
                alone = argument[0] if isinstance(argument, list) and len(argument) == 1 else argument
                if isinstance(alone, torch.Tensor):
                    require(alone.is_contiguous(), f"HCCL {name}: tensors must be contiguous")
            return _Work(method(group, *args, **kwargs), group, (args, kwargs))
        return method(group, *args, **kwargs)

    return call


def _resize(storage, size, _real=torch.UntypedStorage.resize_):
    """The allocator keeps memory until HCCL is done with it, and MindSpeed frees some before that."""
    is_in_use = size == 0 and any(storage.data_ptr() in work.addresses for work in list(in_flight))
    return storage if is_in_use else _real(storage, size)


def install(soc):
    """Register "hccl". A group that asks for gloo stays gloo, and takes what gloo takes."""
    c10d = dist.distributed_c10d
    dist.Backend.register_backend("hccl", dist.ProcessGroupGloo, devices=["cpu"])

    def is_hccl(group):
        return "hccl" in c10d._world.pg_backend_config.get(group or dist.group.WORLD, "")

    for name, method in checked_methods(soc, is_hccl).items():
        setattr(dist.ProcessGroup, name, method)
    c10d._get_object_coll_device = lambda group=None: "npu" if is_hccl(group) else "cpu"
    if torch.__version__ < "2.7":  # its barrier makes a tensor on that device, in C++

        def barrier(group, opts, _real=dist.ProcessGroup.barrier):
            opts.device = torch.device("cpu")
            return _real(group, opts=opts)

        dist.ProcessGroup.barrier = barrier
    torch.UntypedStorage.resize_ = _resize
    dist.is_hccl_available = lambda: True
