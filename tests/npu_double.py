"""A torch_npu that computes over gloo, and refuses whatever the vendor's operators refuse.

Its limits are written out from the vendor's documents, and share nothing with mc2's.
"""

import contextlib
import sys
import types
from unittest import mock

import torch
import torch.distributed as dist

from mc2.backends import ascend

A2, A3, ASCEND_950, FIRST_910 = 223, 253, 260, 104


class Refused(RuntimeError):
    pass


def require(condition, rule):
    if not condition:
        raise Refused(rule)


class Double(types.ModuleType):
    def __init__(self, soc, fault):
        super().__init__("torch_npu")
        self.soc, self.fault = soc, fault
        self.npu = types.SimpleNamespace(get_soc_version=lambda: soc)
        self.calls = []
        self.generation = 0  # reinit_process_group gives every communicator a new name
        self._groups, self._used = {}, set()

    def communicator(self, group):
        def get_hccl_comm_name(rankid, *, init_comm=True):
            require(rankid == dist.get_rank(), "the argument is the global rank")
            name = f"{group.group_name}/{self.generation}"
            self._groups[name] = group
            return name

        return types.SimpleNamespace(get_hccl_comm_name=get_hccl_comm_name)

    def _admit(self, x, w, hcom, world_size, bias, comm_turn):
        require(isinstance(hcom, str) and hcom.endswith(f"/{self.generation}"), "no such communicator")
        group = self._groups[hcom]
        sizes = (2, 4, 8) if self.soc == A2 else (2, 4, 8, 16, 32) if self.soc in (A3, ASCEND_950) else ()
        require(world_size in sizes and world_size == group.size(), "world_size")
        require(x.dim() == w.dim() == 2 and x.shape[1] == w.shape[0], "two matrices with equal k")
        require(x.dtype == w.dtype and x.dtype in (torch.float16, torch.bfloat16), "dtype")
        require(256 <= x.shape[1] < 65535, "k")
        require(x.numel() and w.numel(), "empty input")
        require(x.is_contiguous() and x.stride(1) == 1, "x is transposed or strided")
        require(w.is_contiguous() or w.t().is_contiguous(), "w is strided")
        require(bias is None and comm_turn == 0, "bias, comm_turn")
        self._used = {used for used in self._used if used in dist.distributed_c10d._world.pg_map} | {group}
        require(self.soc != A2 or len(self._used) == 1, "one communicator on A2")
        return group

    def npu_all_gather_base_mm(
        self, x, x2, hcom, world_size, /, *, bias=None, gather_index=0, gather_output=True, comm_turn=0
    ):
        group = self._admit(x, x2, hcom, world_size, bias, comm_turn)
        require(gather_index == 0, "gather_index")
        self.calls.append(("gather", gather_output))
        shards = [torch.empty_like(x) for _ in range(world_size)]
        dist.all_gather(shards, x, group=group)
        if self.fault == "swap":
            shards[0], shards[1] = shards[1], shards[0]
        gathered = torch.cat(shards)
        return (gathered.float() @ x2.float()).to(x.dtype), gathered if gather_output else x.new_empty(0)

    def npu_mm_reduce_scatter_base(self, x, x2, hcom, world_size, /, *, reduce_op="sum", bias=None, comm_turn=0):
        group = self._admit(x, x2, hcom, world_size, bias, comm_turn)
        require(reduce_op == "sum" and x.shape[0] % world_size == 0, "reduce_op, m")
        self.calls.append(("scatter", None))
        total = (x.float() @ x2.float()).to(x.dtype).float()
        dist.all_reduce(total, group=group)
        mine = group.rank() ^ 1 if self.fault == "swap" and group.rank() < 2 else group.rank()
        return (total.chunk(world_size)[mine] / (world_size if self.fault == "average" else 1)).to(x.dtype)


@contextlib.contextmanager
def installed(soc=A2, fault=None):
    double, real = Double(soc, fault), dist.ProcessGroup._get_backend

    def get_backend(group, device):
        return double.communicator(group) if device.type in ("npu", "privateuseone") else real(group, device)

    before = sys.modules.get("torch_npu")
    sys.modules["torch_npu"] = double
    try:
        with mock.patch.object(dist.ProcessGroup, "_get_backend", get_backend):
            yield double
    finally:
        ascend._owns_communicator.clear()
        del sys.modules["torch_npu"]
        if before:
            sys.modules["torch_npu"] = before
