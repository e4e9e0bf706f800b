"""A benchmark, not a test: the CPU time of a call whose Ascend operator is a no-op.

torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 -m tests.host_time
"""

import statistics
import time
import types
from functools import partial

import torch
import torch.distributed as dist

import mc2
from mc2.bench import gpt
from mc2.patches.device import adapt_megatron_to
from tests.support import fake_npu

CALLS, SAMPLES = 50, 401


class Bare(torch.autograd.Function):
    """The least that any fused linear must do around its operator."""

    @staticmethod
    def forward(ctx, x, weight, operator):
        ctx.save_for_backward(x, weight)
        return operator(x.flatten(0, -2), weight.t())[0].view(-1, x.shape[1], weight.shape[0])


def print_microseconds(calls):
    samples = {name: [] for name in calls}
    for _ in range(SAMPLES):  # in turn, so that a drift in the machine's speed falls on all alike
        for name, call in calls.items():
            start = time.thread_time()
            for _ in range(CALLS):
                call()
            samples[name].append((time.thread_time() - start) / CALLS * 1e6)
    for name, times in samples.items():
        print(f"{name:32}{min(times):6.1f} us at best, {statistics.median(times):6.1f} in the median")


def main():
    adapt_megatron_to("cpu")
    from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear

    dist.init_process_group("gloo")
    group = gpt.start_megatron(2, 60)
    x = torch.zeros(8, 2, 256, dtype=torch.bfloat16, requires_grad=True)
    options = {"config": gpt.transformer_config(2, 2, 1, x.dtype), "init_method": torch.nn.init.zeros_, "bias": False}
    column = ColumnParallelLinear(256, 512, **options)
    row = RowParallelLinear(512, 256, input_is_parallel=True, skip_bias_add=False, **options)
    gathered, scattered, w = (x.new_empty(32, 256), x.new_empty(0)), x.new_empty(8, 256), column.weight.detach().t()
    communicator = types.SimpleNamespace(get_hccl_comm_name=lambda rank: "name")

    with fake_npu.installed() as fake:
        fake.npu_all_gather_base_mm = lambda *args, **kwargs: gathered
        fake.npu_mm_reduce_scatter_base = lambda *args, **kwargs: scattered
        fake.communicator = lambda group: communicator
        mc2.enable(backend="ascend")
        calls = {
            "all_gather_matmul": partial(mc2.all_gather_matmul, x.detach(), w, group),
            "matmul_reduce_scatter": partial(mc2.matmul_reduce_scatter, x.detach(), w, group),
            "a bare autograd Function": partial(Bare.apply, x, column.weight, fake.npu_all_gather_base_mm),
            "column_parallel_linear": partial(mc2.column_parallel_linear, x, column.weight, group=group),
            "row_parallel_linear": partial(mc2.row_parallel_linear, x, row.weight, group=group),
            "Megatron's column layer, whole": partial(column, x),
            "Megatron's row layer, whole": partial(row, x),
        }
        calls["all_gather_matmul"]()  # the group's first call is a vote
        torch.optim.SGD([x]).step()  # until a first step, mc2 also watches for bypassed linears
        if dist.get_rank() == 0:
            print_microseconds(calls)
        dist.barrier()
        mc2.disable()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
