"""A job's real layers, run as one rank with no memory and no peers."""

import contextlib

import pytest
import torch
import torch.distributed as dist

import mc2
from mc2.bench.shapes import Model
from mc2.core import patching, state
from mc2.core.config import Settings
from mc2.estimate import dry_run
from mc2.estimate.events import Matmul, Operator, Transfer
from mc2.estimate.layers import Parts
from mc2.estimate.machines import MACHINES, Device
from mc2.patches.device import meta
from tests.support import fake_npu, models
from tests.support.estimates import apart, in_a_new_process, job, times
from tests.support.pool import on_ranks, run_on

pytestmark = pytest.mark.megatron


def work_of(events):
    """The multiplications, wherever they are made."""
    matmuls = [event.matmul if isinstance(event, Operator) else event for event in events]
    return sum(each.batch * each.m * each.k * each.n for each in matmuls if isinstance(each, Matmul))


def bytes_of(events):
    transfers = [event.transfer if isinstance(event, Operator) else event for event in events]
    return sum(each.bytes for each in transfers if isinstance(each, Transfer))


@apart
def test_every_path_does_the_layers_own_multiplications_and_moves_its_bytes():
    weights = 8192 * (10240 + 8192 + 3 * 28672) // 8
    one_transfer = 4096 * 8192 * 2 * 7 // 8
    for frozen, passes, transfers in ((False, 3, 10), (True, 2, 8)):
        case, a2 = job("llama2-70b", 8, 4096, frozen), MACHINES["a2"].device
        traces = [dry_run.stock_trace(case, a2), dry_run.mc2_trace(case, a2)]
        for schedule in ("auto", "direct", "collective", "chunked", "serial"):
            traces.append(dry_run.mc2_trace(case.with_settings(backend="pipelined", schedule=schedule), a2))
        for events, _ in traces:
            assert work_of(events) == passes * 4096 * weights
            assert bytes_of(events) == pytest.approx(transfers * one_transfer)


@apart
def test_stocks_times_stay_those_that_the_manual_was_written_with():
    """The model is the yardstick for mc2's rules, so it must not move unseen."""
    trainable = {"a2": (12755, 10096), "a3": (11638, 9422), "a100": (13868, 11804), "h100": (5566, 4235)}
    frozen = {"a2": (38896, 27152), "a3": (35039, 25325), "a100": (39336, 29852), "h100": (16999, 11210)}
    for expected, case in ((trainable, (4096, False)), (frozen, (16384, True))):
        for machine, pair in expected.items():
            found = times("llama2-70b", machine, 8, *case)
            assert (found.stock, found.free_link) == pytest.approx(pair, rel=0.01)  # Megatron 0.12 has one add fewer


# The MLP's second linear has k = 128, which the operators refuse. On a CPU, the rule cuts these 1,024 tokens.
NARROW = Model(512, 256, 4, 4, 256, 1024, 1)
VARIED = [(False, {}), (True, {}), (False, {"all_gather_recomputation": False}), (True, {"lora_rank": 4})]


def lines_of(report, with_plan):
    return [(e.direction, e.layer, e.operation, e.rows, e.k, e.n, e.reason, e[7 if with_plan else 6]) for e in report]


def really_taken(on_npu):
    models.start()
    model, dtype, found = NARROW._replace(length=8) if on_npu else NARROW, (torch.float32, torch.bfloat16)[on_npu], []
    for frozen, given in VARIED:
        settings = {"backend": "ascend" if on_npu else "auto", **given}
        rank = settings.pop("lora_rank", None)
        with fake_npu.installed() if on_npu else contextlib.nullcontext(), mc2.turbo_config.override():
            mc2.enable(**settings)
            parts = Parts(model, 2, dtype).requires_grad_(not frozen)
            for weight in parts.parameters():
                weight.detach().zero_()
            if rank:
                mc2.lora.inject(parts, rank)
            parts.layer(torch.zeros(model.length // 2, 1, 512, dtype=dtype, requires_grad=True)).sum().backward()
            found.append(lines_of(mc2.report(reset=True), with_plan=not on_npu))
    return found


def estimated(on_npu):
    model = NARROW._replace(length=8) if on_npu else NARROW
    device = MACHINES["a2"].device if on_npu else Device("cpu", dtype=torch.float32)
    jobs = [dry_run.Job(model, 2, frozen, Settings(**given)) for frozen, given in VARIED]
    return [lines_of(dry_run.mc2_trace(each, device).report, with_plan=not on_npu) for each in jobs]


@pytest.mark.parametrize("world", [2])
@pytest.mark.parametrize("on_npu", [False, True])
def test_the_paths_are_those_that_real_ranks_take(world, on_npu):
    """The fake NPU's tensors are on the CPU, so there the pipelined backend's plans are not compared."""
    taken = run_on(world, really_taken, cpu_only=True, on_npu=on_npu)[0]
    assert in_a_new_process(estimated, on_npu) == taken
    assert {line[-1].split()[0] for line in taken[1]} == ({"ascend", "pipelined"} if on_npu else {"pipelined"})


@apart
def test_each_machine_has_its_own_rules():
    def reasons(machine):
        report = dry_run.mc2_trace(job("llama2-7b", 16, 4096, frozen=True), MACHINES[machine].device).report
        return {entry.reason for entry in report}

    assert reasons("a2") == {"the operators take a group size in (2, 4, 8) on Atlas A2, not 16"}
    assert reasons("a3") == {"within the operators' limits"}
    assert reasons("h100") == {"the tensors are on cuda, not on an NPU"}


@apart
def test_an_adapters_transfer_has_its_own_communicator_beside_an_operator():
    events = dry_run.mc2_trace(job("llama2-7b", 8, 4096, lora_rank=16), MACHINES["a3"].device).events
    of_operators = {event.transfer.communicator for event in events if isinstance(event, Operator)}
    of_adapters = {event.communicator for event in events if isinstance(event, Transfer)}
    assert len(of_operators) == 1 and of_adapters - of_operators


@apart
def test_the_process_is_left_as_it_was_even_after_an_error():
    before = torch.cuda.current_device, repr(mc2.turbo_config)
    with pytest.raises(ValueError, match="no column or row linear matches"):
        times("llama2-7b", "a2", 8, 4096, lora_rank=8, lora_targets="linear_none")
    assert times("llama2-7b", "a2", 8, 4096, chunks=3).speedup > 1
    assert (torch.cuda.current_device, repr(mc2.turbo_config)) == before
    assert not (dist.is_initialized() or state.enabled or mc2.report() or "device" in vars(torch.Tensor))
    with meta.playing("npu", None):
        assert set(meta.FEATURE.states.values()) == {patching.APPLIED}


@on_ranks(2, cpu_only=True)
def test_a_rank_of_a_real_job_cannot_estimate():
    with pytest.raises(RuntimeError, match="Use another process"):
        times("llama2-7b", "a2", 8, 4096)
