"""A benchmark, not a test: stock Megatron, MindSpeed's own CoC and mc2 on one column + row pair, on two CPU ranks.

PYTHONPATH=<MindSpeed>:<Megatron-LM> python -m tests.coc_vs_mc2 [REPEATS]

MindSpeed imports torch_npu, so this runs on the fake. The link is limited as by ``mc2 bench --link 0.75x``.
"""

import contextlib
import importlib
import os
import sys
import types
from functools import partial

from tests.support import fake_npu

ROWS, HIDDEN, RATIO = 2048, 1024, 0.75


def launch():
    path = os.pathsep.join([str(fake_npu.PATH), os.environ["PYTHONPATH"]])
    outer = {"MC2_OUTER_NETNS": os.readlink("/proc/self/ns/net"), "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": path}
    ranks = [sys.executable, "-m", "torch.distributed.run", "--master-addr", "127.0.0.1", "--nproc-per-node", "2"]
    command = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh", *ranks, "-m", __spec__.name]
    os.execvpe("unshare", [*command, *sys.argv[1:]], os.environ | fake_npu.ENVIRONMENT | outer)


def pair(column, row, frozen):
    """Forward and backward, which give the output and the gradients."""
    import torch

    from mc2.bench import gpt

    config = gpt.transformer_config(HIDDEN, 2, 1, torch.float32, gradient_accumulation_fusion=False)
    config.coc_mode, config.coc_parallel_num, config.coc_fused_kernel = 2, 2, False
    common = {"config": config, "init_method": config.init_method, "bias": False, "skip_bias_add": False}
    torch.manual_seed(0)
    first = column(HIDDEN, 2 * HIDDEN, **common).requires_grad_(not frozen)
    second = row(2 * HIDDEN, HIDDEN, input_is_parallel=True, **common).requires_grad_(not frozen)
    torch.manual_seed(1 + torch.distributed.get_rank())
    x, grad = torch.randn(ROWS // 2, 1, HIDDEN, requires_grad=True), torch.randn(ROWS // 2, 1, HIDDEN)

    def run():
        out = second(first(x)[0])[0]
        return out.detach(), *torch.autograd.grad(out, [x] if frozen else [x, first.weight, second.weight], grad)

    return run


def main(repeats=9):
    import torch

    importlib.import_module("mindspeed.megatron_adaptor")  # without --use-ascend-coc, so Megatron's layers stay stock
    # CoC imports this and never uses it. It would bring in MindSpeed's auto-tuner, with SQLAlchemy and scikit-learn.
    sys.modules.setdefault("mindspeed.core.training", types.ModuleType("training"))
    del torch.Tensor.device  # mc2 is to see that the tensors are on the CPU

    from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
    from megatron.training.global_vars import set_args
    from mindspeed.args_utils import get_mindspeed_args
    from mindspeed.core.tensor_parallel.coc_feature import adaptor as coc
    from mindspeed.core.tensor_parallel.coc_feature.min_comm_cfg import min_comm_config

    from mc2.bench import gpt, link
    from mc2.bench.cases import Cases, fused
    from mc2.bench.shapes import Shape
    from mc2.bench.timing import Variant, compare
    from mc2.cli.bench import calibrate

    @contextlib.contextmanager
    def in_pieces(count):
        min_comm_config.parallel_num = count
        yield

    torch.distributed.init_process_group("gloo")
    device, args = torch.device("cpu"), get_mindspeed_args()
    args.gradient_accumulation_fusion = False  # CoC's backward reads this from Megatron's global arguments
    set_args(args)
    cases = Cases(gpt.start_megatron(2, 300), device, torch.float32)
    link.set_rate(rate := calibrate(cases, Shape(ROWS, HIDDEN, HIDDEN), RATIO, device))
    for frozen in (False, True):
        stock = pair(ColumnParallelLinear, RowParallelLinear, frozen)
        theirs = pair(coc.MindSpeedCoCColumnParallelLinear, coc.MindSpeedCoCRowParallelLinear, frozen)
        variants = [
            Variant("stock", stock),
            *(Variant("best CoC", theirs, partial(in_pieces, count)) for count in (2, 4, 8)),
            Variant("mc2 chunked", stock, partial(fused, schedule="chunked")),
            Variant("mc2", stock, partial(fused, schedule="collective")),
        ]
        expected = stock()
        for variant in variants:
            with variant.setting():
                torch.testing.assert_close(variant.run(), expected, rtol=1e-3, atol=1e-3)
        ms = {name: figures["median_ms"] for name, figures in compare(variants, int(repeats), device).items()}
        if torch.distributed.get_rank() == 0:
            times = ", ".join(f"{name} {time:.0f} ms" for name, time in ms.items())
            state = "frozen" if frozen else "trainable"
            print(
                f"{state}, {rate / 1e9:.2f} Gbit/s: {times}; mc2 is {ms['best CoC'] / ms['mc2']:.2f}x CoC", flush=True
            )
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:]) if "RANK" in os.environ else launch()
