"""The fused operators, computed over gloo.

Their limits are written out from the vendor's documents, and share nothing with mc2's.
"""

import collections
import os
import types
from unittest import mock

import torch
import torch.distributed as dist

from ._attention import AttentionOperators
from ._eight_bit import FP8, EightBitOperators, as_dtype, require_scale
from ._hccl import in_flight, require_free_for_an_operator
from ._operators import npu_grouped_matmul
from ._rules import A2, A3, ASCEND_950, is_on_cpu, require
from ._sorting import SortingOperators

HALVES = (torch.float16, torch.bfloat16)


class FakeTorchNpu(AttentionOperators, EightBitOperators, SortingOperators, types.ModuleType):
    def __init__(self, soc, fault=None, takes_int8=True):
        super().__init__("torch_npu")
        self.soc, self.fault = soc, fault
        self.npu = types.SimpleNamespace(get_soc_version=lambda: soc)
        self.npu.utils = types.SimpleNamespace(get_cann_version=lambda: self.cann)
        self.cann, self.hccl_config = "8.3.RC1", {}
        self.transfers_beside = []  # how many were in flight during each fused operator
        self.group_options = []  # each that was made for a new group
        self._C = mock.Mock(**{"_distributed_c10d.ProcessGroupHCCL.Options": self._new_options})
        self.calls, self.kernels = [], collections.Counter()  # the fused operators, and the others
        self.attention_calls = []
        self.ranks_per_machine = 8
        self.megabyte = 2**20  # a test may shrink it, to reach the MoE operators with few rows
        self.generation = 0  # reinit_process_group gives every communicator a new name
        self._groups, self._used, self._modes = {}, set(), {}
        schema = "bias, gather_index, gather_output, comm_turn"
        schema += takes_int8 * ", x1_scale, x2_scale, output_dtype, comm_mode"
        self.npu_all_gather_base_mm = _with_schema(self.npu_all_gather_base_mm, schema)

    def _new_options(self):
        self.group_options.append(types.SimpleNamespace(hccl_config={}))
        return self.group_options[-1]

    def get_backend(self, real):
        """What replaces ``ProcessGroup._get_backend``."""
        return lambda group, device: (
            self.communicator(group) if device.type in ("npu", "privateuseone") else real(group, device)
        )

    def communicator(self, group):
        def get_hccl_comm_name(rankid, *, init_comm=True):
            require(rankid == dist.get_rank(), "the argument is the global rank")
            name = f"{group.group_name}/{self.generation}"
            self._groups[name] = group
            return name

        timeout = group._get_backend(torch.device("cpu")).options._timeout
        options = types.SimpleNamespace(hccl_config=self.hccl_config, _timeout=timeout)
        return types.SimpleNamespace(get_hccl_comm_name=get_hccl_comm_name, options=options)

    def _group(self, hcom, comm_mode=None):
        require(isinstance(hcom, str) and hcom.endswith(f"/{self.generation}"), "no such communicator")
        group = self._groups[hcom]
        require_free_for_an_operator(group)
        self.transfers_beside.append(len(in_flight))
        self._used = {used for used in self._used if used in dist.distributed_c10d._world.pg_map} | {group}
        require(self.soc != A2 or len(self._used) == 1, "one communicator on A2")
        machines = {rank // self.ranks_per_machine for rank in dist.get_process_group_ranks(group)}
        require(self.soc != A2 or len(machines) == 1, "an HCCS full mesh on A2")
        require(self._modes.setdefault(hcom, comm_mode) == comm_mode, "two modes on a communicator are undocumented")
        if comm_mode is not None:
            buffer = self.hccl_config.get("hccl_buffer_size", int(os.environ.get("HCCL_BUFFSIZE", 200)))
            require(comm_mode == "aiv" and self.soc in (A2, A3) and group.size() <= 8, "comm_mode")
            require(buffer >= 200 and self.cann >= "8.3", "aiv needs a 200 MiB buffer and the V2 kernels")
        return group

    def _admit(self, x, w, hcom, world_size, bias, comm_turn, comm_mode=None, **int8):
        """The group, the operands in fp32, and the dtype of the output."""
        group = self._group(hcom, comm_mode)
        sizes = (2, 4, 8) if self.soc == A2 else (2, 4, 8, 16, 32) if self.soc in (A3, ASCEND_950) else ()
        require(world_size in sizes and world_size == group.size(), "world_size")
        require_matrices(x, w)
        require(256 <= x.shape[1] < 65535, "k")
        require(bias is None and comm_turn == 0, "bias, comm_turn")
        if x.dtype == torch.int8:
            return group, *self._admit_int8(x, w, comm_mode, **int8)
        require(x.dtype in HALVES and all(value is None for value in int8.values()), "dtype")
        return group, x.float(), w.float(), x.dtype

    def _admit_int8(self, x, w, comm_mode, x1_scale=None, x2_scale=None, output_dtype=None):
        require(comm_mode == "aiv", "int8 needs aiv")
        for scale, shape in ((x1_scale, (x.shape[0], 1)), (x2_scale, (1, w.shape[1]))):
            require(scale.shape == shape and scale.dtype == torch.float32 and scale.is_contiguous(), "scale")
        require(output_dtype in (None, *HALVES), "output_dtype")
        return x * x1_scale, w * x2_scale, output_dtype or torch.bfloat16

    def npu_all_gather_base_mm(
        self, x, x2, hcom, world_size, /, *, bias=None, gather_index=0, gather_output=True, comm_turn=0, **int8
    ):
        group, full, w, dtype = self._admit(x, x2, hcom, world_size, bias, comm_turn, **int8)
        require(gather_index == 0 and (gather_output or int8.get("comm_mode") != "aiv"), "gather_index, gather_output")
        self.calls.append(("int8 gather" if x.dtype == torch.int8 else "gather", gather_output))
        out = (self._gathered(full, group) @ w).to(dtype)
        return out, self._gathered(x, group) if gather_output else x.new_empty(0)

    def _gathered(self, x, group):
        shards = [torch.empty_like(x) for _ in range(group.size())]
        dist.all_gather(shards, x, group=group)
        if self.fault == "swap":
            shards[0], shards[1] = shards[1], shards[0]
        return torch.cat(shards)

    def npu_mm_reduce_scatter_base(
        self, x, x2, hcom, world_size, /, *, reduce_op="sum", bias=None, comm_turn=0, **int8
    ):
        group, full, w, dtype = self._admit(x, x2, hcom, world_size, bias, comm_turn, **int8)
        require(reduce_op == "sum" and x.shape[0] % world_size == 0, "reduce_op, m")
        self.calls.append(("int8 scatter" if x.dtype == torch.int8 else "scatter", None))
        total = (full @ w).to(dtype).float()
        dist.all_reduce(total, group=group)
        mine = group.rank() ^ 1 if self.fault == "swap" and group.rank() < 2 else group.rank()
        return (total.chunk(world_size)[mine] / (world_size if self.fault == "average" else 1)).to(dtype)

    def npu_mm_all_reduce_base(self, x1, x2, hcom):
        group = self._group(hcom)
        require(self.soc == A2 and group.size() in (1, 2, 4, 8) and not torch.is_grad_enabled(), "A2 inference")
        require_matrices(x1, x2)
        require(x1.dtype in HALVES, "dtype")
        self.calls.append(("all-reduce", None))
        total = (x1.float() @ x2.float()).to(x1.dtype).float()
        dist.all_reduce(total, group=group)
        return total.to(x1.dtype)

    def npu_grouped_matmul(self, x, weight, *, group_list, split_item, group_type, group_list_type=0, **scaling):
        (rows,), ends = x, group_list.cumsum(0) if group_list_type else group_list
        if rows.dtype in FP8:
            require(self.soc == ASCEND_950 and len(weight) == 1 and weight[0].dtype in FP8, "FP8")
            (w_scale,), (x_scale,) = scaling["scale"], scaling["per_token_scale"]
            require_scale(w_scale, ends.shape)
            require_scale(x_scale, ends.shape)
            self.kernels["fp8 grouped_matmul"] += 1
            (out,) = type(self).npu_grouped_matmul(
                self, [rows.float()], [weight[0].float()], group_list=ends, split_item=split_item, group_type=group_type
            )
            scale = (w_scale * x_scale)[:, None]
            scale = scale[..., None] if group_type == 2 else scale.repeat_interleave(ends.diff(prepend=ends[:1] * 0), 0)
            return [(out * scale).to(as_dtype(scaling["output_dtype"]))]
        require(group_list.dtype == torch.int64 and not is_on_cpu(group_list), "group_list")
        require(split_item in (2, 3) and len(weight) <= 128 and {w.dtype for w in weight} == {rows.dtype}, "weight")
        require(
            {w.dim() for w in weight} == {3 if len(weight) == 1 and group_type == 0 else 2}, "a weight's dimensions"
        )
        require(all(w.is_contiguous() or w.mT.is_contiguous() for w in weight), "a weight is strided")
        require(rows.dtype in HALVES or len(weight) == 1, "fp32 takes a single weight")
        require(len({is_transposed(w) for w in weight}) == 1, "the weights are all transposed, or none is")
        require((rows.t() if group_type == 2 else rows).is_contiguous(), "x is strided")
        require(rows.numel() == 1 or is_transposed(rows) == (group_type == 2), "x is transposed only for group_type 2")
        self.kernels["copy of a weight"] += sum(not (w.is_contiguous() or is_transposed(w)) for w in weight)
        require(ends[-1] == rows.shape[group_type == 2] > 0, "the groups add up to the rows")
        self.kernels["grouped_matmul"] += 1
        return npu_grouped_matmul(x, weight, group_list=ends, group_type=group_type)

    def _admit_experts(self, x, weight, hcom, world, sent, received, transposed):
        group, weight_is_dense = self._group(hcom), weight.is_contiguous()
        require(self.soc == A3 and world == group.size() and world in (8, 16, 32, 64), "SoC, ep_world_size")
        require(len(weight) <= 32 and len(sent) == len(received) == world * len(weight) <= 256, "experts")
        require_matrices(x, (weight := weight.mT if transposed else weight)[0])
        require(x.dtype in HALVES and weight_is_dense and max(weight.shape) < 65536, "dtype, weight")
        require(len(x) == sum(sent), "the counts add up to the rows")
        require_volume(sent, received, world, x.shape[1], self.megabyte)
        return group, weight

    def npu_alltoallv_gmm(
        self, x, weight, hcom, world, sent, received, *, trans_gmm_weight=False, permute_out_flag=False
    ):
        group, weight = self._admit_experts(x, weight, hcom, world, sent, received, trans_gmm_weight)
        self.calls.append(("dispatch", permute_out_flag))
        blocks = _swapped(x, sent, received, group).split(received)
        by_expert = [
            torch.cat(blocks[j :: len(weight)][:: -1 if self.fault == "swap" else 1]) for j in range(len(weight))
        ]
        out = torch.cat([rows @ matrix for rows, matrix in zip(by_expert, weight, strict=True)])
        return out, None, torch.cat(by_expert) if permute_out_flag else None

    def npu_gmm_alltoallv(self, x, weight, hcom, world, sent, received, *, trans_gmm_weight=False):
        group, weight = self._admit_experts(x, weight, hcom, world, sent, received, trans_gmm_weight)
        self.calls.append(("combine", None))
        count = len(weight)
        blocks = x.split([sent[rank * count + j] for j in range(count) for rank in range(world)])
        out = torch.cat([blocks[j * world + rank] @ weight[j] for rank in range(world) for j in range(count)])
        return _swapped(out, sent, received, group), None


def require_volume(sent, received, world, input_width, megabyte=2**20):
    """As the tiling of both operators has it in CANN 8.2 and 8.3: for each peer, and for the rank itself."""
    rows = torch.tensor([sent, received]).view(2 * world, -1).sum(1).tolist()
    require(all(2 * megabyte <= count * input_width * 2 <= 100 * megabyte for count in rows), "[2MB, 100MB]")


def is_transposed(tensor):
    """CANN's test for it, which also reads the stride of a dimension of one. Any other strided tensor is copied."""
    *batch, rows, columns = tensor.shape
    return tensor.stride() == (*[rows * columns] * len(batch), 1, rows)


def _swapped(x, sent, received, group):
    splits = [torch.tensor(counts).view(group.size(), -1).sum(1).tolist() for counts in (received, sent)]
    dist.all_to_all_single(out := x.new_empty(sum(received), x.shape[1]), x, *splits, group=group)
    return out


def require_matrices(x, w):
    require(x.dim() == w.dim() == 2 and x.shape[1] == w.shape[0] and x.dtype == w.dtype, "two matrices that match")
    require(not is_on_cpu(x) and not is_on_cpu(w), "the operators have no CPU kernel")
    require(x.numel() and w.numel(), "empty input")
    require(x.is_contiguous() and x.stride(1) == 1, "x is transposed or strided")
    require(w.is_contiguous() or w.t().is_contiguous(), "w is strided")


def _with_schema(operator, schema):
    """The operator as torch.ops.npu holds it."""

    def bound(*args, **options):
        require(all(name in schema for name in options), "no such argument in this release")
        return operator(*args, **options)

    bound.default = types.SimpleNamespace(_schema=schema)
    return bound
