"""Every schedule, Function and kind of layer under the rules of NCCL and HCCL, which gloo does not enforce."""

import contextlib
import itertools
import random

import pytest
import torch
import torch.distributed as dist

import mc2
from tests.support import fake_npu, models, strict_transport
from tests.support.adapters import seeded
from tests.support.pool import Pool, on_ranks
from tests.support.specs import both_specs
from tests.support.strict_transport import Violation
from tests.support.unsharded import FUNCTIONS, Case, assert_same, paths

SCHEDULES = ("auto", "collective", "direct", "chunked", "features", "serial")


def break_each_rule():
    def gather(x):
        out = x.new_empty(2 * len(x))
        return out, dist.all_gather_into_tensor(out, x, group=group, async_op=True)

    def input_changed():
        _, work = gather(x := torch.ones(4))
        x += 1
        work.wait()

    def output_written():
        out, work = gather(x := torch.ones(4))
        out[:4] = x
        work.wait()

    def input_freed():
        _, work = gather(torch.ones(4))
        work.wait()

    def other_counts():
        dist.all_to_all_single(torch.ones(2), torch.ones(2), [1, 1], [2, 0], group=group)

    def receive_before_send():
        peer, into, x = 1 - dist.get_rank(), torch.ones(4), torch.ones(4)
        transport.patience = 0.5
        for work in [dist.irecv(into, peer, group), dist.isend(x, peer, group)]:
            work.wait()

    faults = {
        "an input was written": input_changed,
        "an output was written": output_written,
        "freed before wait": input_freed,
        "never waited for": lambda: (gather(torch.ones(4)), transport.check()),
        "not contiguous": lambda: dist.all_reduce(torch.ones(4, 4).t()[1:], group=group),
        "different collectives": lambda: dist.all_reduce(torch.ones(4 + dist.get_rank()), group=group),
        "counts differ": other_counts,
        "deadlock": receive_before_send,
    }
    with strict_transport.installed() as transport:
        group = dist.new_group()
        out, work = gather(x := torch.ones(4))
        assert out.isnan().all()
        work.wait()
        assert torch.equal(out, x.repeat(2))
        for message, fault in faults.items():
            group = dist.new_group()
            with pytest.raises(Violation, match=message):
                fault()
                pytest.fail(f"not caught: {message}")
            transport.pending.clear()


def test_the_strict_transport_catches_what_it_claims_to():
    with contextlib.closing(Pool(2, cpu_only=True)) as pool:  # its own, since a deadlocked stream never ends
        pool.run(break_each_rule)


@on_ranks(2, 3, 4, cpu_only=True)
@pytest.mark.parametrize("device_type", ["cuda", "npu"])
def test_every_schedule_and_function(device_type, tmp_path):
    draw, world = random.Random(device_type), dist.get_world_size()
    group, vendor = dist.new_group(), fake_npu.installed() if device_type == "npu" else contextlib.nullcontext()
    with vendor, strict_transport.on(device_type):
        for schedule, kind, frozen in itertools.product(SCHEDULES, FUNCTIONS, (False, True)):
            mc2.turbo_config.update(
                schedule=schedule,
                chunks=draw.choice([None, None, 1, 3]),
                all_gather_recomputation=draw.random() < 0.7,
                check=draw.choice([0, 0, 1]),
            )
            width = draw.choice([8, 256])  # the larger reaches the vendor's operators
            rows = draw.choice([1, 4, 4, [*draw.choices([0, 1, 5], k=world - 1), 4]])
            trains = draw.choice(["xb", "x"] if frozen else ["xwb", "xwb", "w"])
            case = Case(kind, rows=rows, k=width, n=width, dtype=torch.bfloat16, trains=trains, group=group)
            case.check(FUNCTIONS[kind][frozen].apply(case.x, case.weight, case.bias, group, False, case.sizes))
            case = Case("row", bias=False, group=group)
            assert_same(mc2.matmul_all_reduce(case.x, case.weight.t(), group), case._out)
        if world == 2:
            mc2.turbo_config.update(schedule="auto", chunks=None, tune=tmp_path / "plans.json")
            Case("row", trains="x", group=group).check()
    assert paths() >= {"pipelined", "ascend"} if device_type == "npu" and world != 3 else "ascend" not in paths()
    dist.destroy_process_group(group)


@pytest.mark.megatron
@on_ranks(2, 4, cpu_only=True)
@pytest.mark.parametrize("sequence_parallel", [True, False])
@pytest.mark.parametrize("parts", ["", "lora", "lora int8", "lora fp8"])
def test_every_kind_of_layer(sequence_parallel, parts):
    """The spec's model has plain and norm + linear layers, and a tied output layer."""
    models.start()
    model = both_specs("gpt", sequence_parallel=sequence_parallel, num_layers=1)[1]
    if parts:
        mc2.lora.inject(model, rank=2)
        for name, parameter in model.named_parameters():
            parameter.data.copy_(seeded(name, parameter.shape)) if name.endswith("lora_B") else None
    mc2.quantize(model, parts.split()[1]) if " " in parts else None
    mc2.enable(backend="reference")
    expected = models.gradients(model, models.tokens())
    for schedule in SCHEDULES[1:] if dist.get_world_size() == 2 else ["auto"]:
        mc2.enable(backend="auto", schedule=schedule)
        with strict_transport.on("cuda"):
            found = models.gradients(model, models.tokens())
        models.assert_agree(found, expected, 2e-2 if " " in parts else 1e-5)  # rounding may tip an eight-bit value
    assert mc2.report().fused_calls
