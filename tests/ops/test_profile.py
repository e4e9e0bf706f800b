"""mc2.profile() and --mc2-profile."""

import contextlib
import io
import json
import re
import sys
import types
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

import mc2
from mc2.core import ranges, training_steps
from mc2.core.config import set_overlap
from mc2.core.log import logger
from mc2.ops import profiling, reporting, timeline
from tests.support import fake_npu, models, moe
from tests.support.commands import run_as_ranks, succeeded
from tests.support.layers import layer_of, outcome
from tests.support.pool import on_ranks
from tests.support.quantized import QuantizedCase
from tests.support.unsharded import Case, within_limits


class Printed(io.StringIO):
    @property
    def rows(self):
        """Each line of the table, by its columns' names."""
        _, names, rule, *lines, _ = self.getvalue().splitlines()
        spans = [slice(*found.span()) for found in re.finditer("-+", rule)]
        return [{names[span].strip(): line[span].strip() for span in spans} for line in lines]

    def row(self, pattern):
        (found,) = (row for row in self.rows if re.fullmatch(pattern, row["call"]))
        return found

    @property
    def last_line(self):
        return self.getvalue().splitlines()[-1]


class Clock(TorchDispatchMode):
    """The profile's time passes only in a matmul, which takes 3 ms, and in a wait for a transfer, which takes 5."""

    ms = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.ms += 3 * func.name().startswith(("aten::mm", "aten::addmm"))
        return func(*args, **kwargs or {})

    def taking(self, ms, function):
        def timed(*args, **kwargs):
            before, result = self.ms, function(*args, **kwargs)
            self.ms = before + ms
            return result

        return timed

    @contextlib.contextmanager
    def running(self):
        with (
            mock.patch.object(timeline, "time", types.SimpleNamespace(perf_counter=lambda: self.ms / 1e3)),
            mock.patch.object(dist.Work, "wait", self.taking(5, dist.Work.wait)),
            contextlib.redirect_stdout(Printed()) as printed,
            self,
        ):
            yield printed


@on_ranks(2)
def test_a_profile_names_calls_and_phases_and_counts_bytes(tmp_path):
    mc2.turbo_config.update(schedule="direct", chunks=2)
    with contextlib.redirect_stdout(io.StringIO()) as printed, mc2.profile(tmp_path / "traces"):
        for _ in range(2):
            Case("row", rows=250, middle=(), k=8, n=16).check()
    trace = json.loads((tmp_path / "traces" / f"rank{dist.get_rank()}.json").read_text())
    names = {event.get("name") for event in trace["traceEvents"]}
    assert {"mc2.matmul", "mc2.send", "mc2.wait", "mc2.sum", "mc2.weight_grad"} <= names
    assert "mc2.matmul_reduce_scatter 500x8x16 float32 on 2 ranks [pipelined (direct x2)]" in names
    # Each call sends 250 rows of 16 floats.
    rows = re.findall(r"^(\w+) .*direct x2\) +2 .* 0\.032$", printed.getvalue(), re.MULTILINE)
    assert sorted(rows) == (["all_gather_matmul", "matmul_reduce_scatter"] if dist.get_rank() == 0 else [])


@on_ranks(2)
def test_there_are_no_ranges_outside_a_profile_even_after_an_error(tmp_path):
    with pytest.raises(RuntimeError, match="already running"), mc2.profile(tmp_path), mc2.profile(tmp_path):
        pass
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        Case("column").check()
    names = {event.name for event in profiler.events()}
    assert "aten::mm" in names
    assert not any(name.startswith("mc2.") for name in names)


@on_ranks(1)
def test_an_exporter_that_silently_writes_nothing_does_not_stop_the_job(tmp_path):
    silent = mock.patch.object(torch.profiler.profile, "export_chrome_trace")  # as torch_npu's can be
    with silent, mock.patch.object(logger, "warning") as warn, mc2.profile(tmp_path):
        Case("row").check()
    assert "wrote no trace" in warn.call_args.args[0]


@on_ranks(2)
def test_the_backward_gather_has_its_own_row(tmp_path):
    with contextlib.redirect_stdout(io.StringIO()) as printed, mc2.profile(tmp_path):
        Case("column", rows=250, middle=(), k=16).check()
    assert bool(re.search(r"^all_gather 500x16 .*, backward .* 0\.016$", printed.getvalue(), re.M)) == (
        dist.get_rank() == 0
    )


@on_ranks(1)
def test_a_profile_replaces_only_an_earlier_one(tmp_path):
    for _ in range(2):
        with mc2.profile(tmp_path):
            pass
    (tmp_path / "rank0.json").write_text('{"traceEvents": []}')
    with pytest.raises(OSError, match="not a trace that mc2 wrote"), mc2.profile(tmp_path):
        pass
    with pytest.raises(ValueError, match="not a trace that mc2 wrote"):
        mc2.turbo_config.profile = tmp_path
    assert (tmp_path / "rank0.json").read_text() == '{"traceEvents": []}'


@on_ranks(2, cpu_only=True)
@pytest.mark.parametrize("backend", ["pipelined", "reference"])
def test_each_kind_of_call_has_its_time_and_its_waits_as_a_share(backend, tmp_path):
    mc2.turbo_config.update(backend=backend, schedule="serial", check=1)  # the check's time belongs to no call
    cases, clock = [Case("column", rows=rows, middle=()) for rows in (4, 6)], Clock()
    with clock.running() as printed, mc2.profile(tmp_path):
        for case in cases:
            case.check()
        clock.ms = 1000
    if dist.get_rank() == 0:
        columns = ("calls", "total ms", "total share", "waiting ms", "waiting share")
        assert {row["call"].replace(" float32 on 2 ranks", ""): [*map(row.get, columns)] for row in printed.rows} == {
            "all_gather_matmul 8..12x8x6": ["2", "16.000", "1.6%", "10.000", "1.0%"],
            # With the weight's gradient, and without the gather that it waits for.
            "matmul_reduce_scatter 8..12x6x8, backward": ["2", "22.000", "2.2%", "10.000", "1.0%"],
            "all_gather 8..12x8, backward": ["2", "10.000", "1.0%", "10.000", "1.0%"],
        }
        assert printed.last_line == (
            "Exposed transfer: 30.000 ms, or 3.0% of the block. "
            "Hiding all of it would make the block at most 1.03 times as fast."
        )


@on_ranks(2, cpu_only=True)
@pytest.mark.parametrize("has_memory", [True, False])
def test_a_fused_operator_stands_beside_its_matmul_alone(has_memory, tmp_path):
    case, clock = within_limits("column"), Clock()
    no_memory = mock.patch("mc2.backends.matmul.multiply", side_effect=torch.OutOfMemoryError)
    with fake_npu.installed() as fake, contextlib.nullcontext() if has_memory else no_memory:
        fake.npu_all_gather_base_mm = clock.taking(10, fake.npu_all_gather_base_mm)
        case.forward()
        random_state = torch.get_rng_state()
        with clock.running() as printed, mc2.profile(tmp_path):
            case.forward(), case.forward()
    assert torch.equal(random_state, torch.get_rng_state())
    if dist.get_rank() == 0 and has_memory:
        (row,) = printed.rows
        assert [row[name] for name in ("ms a call", "matmul alone", "waiting ms")] == ["10.000", "3.000", "14.000"]
        assert "14.000 ms, or 70.0% of the block" in printed.last_line and "at most 3.33 times" in printed.last_line
    elif dist.get_rank() == 0:
        assert printed.last_line.endswith("fused calls whose matmul found no memory to run alone (2).")


@pytest.mark.megatron
@on_ranks(2, cpu_only=True)
@pytest.mark.parametrize("bits", ["int8", "fp8"])
def test_an_eight_bit_operators_matmul_runs_alone_in_eight_bits(bits, tmp_path):
    with fake_npu.installed(fake_npu.A2 if bits == "int8" else fake_npu.ASCEND_950) as fake:
        mc2.enable(backend="ascend", precision="fp8" if bits == "fp8" else "full")
        if bits == "int8":
            run = partial(
                QuantizedCase("column", bits, rows=2, k=256, n=256, dtype=torch.bfloat16).check, tolerance=0.01
            )
        else:
            case = within_limits("row", trains="x", group=models.start())
            run = partial(outcome, layer_of(case, {"dtype": torch.bfloat16}), case.x)
        with contextlib.redirect_stdout(Printed()) as printed, mc2.profile(tmp_path):
            run()
            before = fake.kernels["quant_matmul"]
    if dist.get_rank() == 0:
        fused = [row for row in printed.rows if row["path"] == "ascend"]
        assert len(fused) == 2 and all(float(row["matmul alone"]) > 0 for row in fused)
        assert fake.kernels["quant_matmul"] - before == 6 * (1 if bits == "int8" else 2)


@pytest.mark.megatron
@on_ranks(4, cpu_only=True)
def test_each_stage_prints_its_training_steps_and_no_evaluation(tmp_path):
    models.start(tp=2, pp=2)
    mc2.enable(profile=tmp_path, profile_steps=2)
    trainer, clock, lengths = models.Trainer(models.build()), Clock(), []
    with clock.running() as printed:
        for step in range(4):
            assert bool(printed.getvalue()) == (step == 3 and dist.get_rank() in (0, 2))
            began = clock.ms
            trainer.step(step)
            lengths.append(clock.ms - began)
            with torch.no_grad():
                trainer.model.decoder.layers[0].mlp(torch.zeros(3, 1, models.HIDDEN))
    assert (tmp_path / f"rank{dist.get_rank()}.json").exists()
    if dist.get_rank() in (0, 2):
        assert f"rank {dist.get_rank()}, over 2 training steps of {lengths[1]:.3f} ms each" in printed.getvalue()
        assert {row["calls"] for row in printed.rows} == {"4"}  # one layer, two steps, two microbatches
        assert ("output_layer" in {row["layer"] for row in printed.rows}) == (dist.get_rank() == 2)
        waited = sum(float(row["waiting ms"]) for row in printed.rows) / 2
        assert f"{waited:.3f} ms, or {waited / lengths[1]:.1%} of the step. Hiding" in printed.last_line


@pytest.mark.megatron
@on_ranks(2, cpu_only=True)
def test_an_moe_has_one_line_for_each_kind_of_call_whatever_its_rows(tmp_path):
    models.start(tp=1, ep=2)
    mc2.enable(chunks=2, schedule="chunked")
    layer = moe.layer_of(moe.build())
    with Clock().running() as printed, mc2.profile(tmp_path):
        for length in (5, 12, 17):
            moe.results(layer, moe.tokens(layer, length))
    if dist.get_rank() == 0:
        in_the_report = [entry.calls for entry in mc2.report() if entry.bytes]
        assert len(printed.rows) == 7  # the counts, and in each pass the probabilities, the dispatch and the combine
        assert sum(int(row["calls"]) for row in printed.rows) == sum(in_the_report)
        assert all(float(row["waiting ms"]) == 5 * int(row["calls"]) for row in printed.rows)


@pytest.mark.megatron
@on_ranks(2, cpu_only=True)
def test_the_last_line_says_what_it_could_not_time(tmp_path):
    models.start()
    mc2.enable()
    case = Case("row")
    fused, refused = layer_of(case), layer_of(case, {"sequence_parallel": False}, input_is_parallel=False)

    def last_line(*runs):
        with contextlib.redirect_stdout(Printed()) as printed, mc2.profile(tmp_path):
            for run in runs:
                run()
        return printed.last_line if dist.get_rank() == 0 else None

    lines = [last_line(), last_line(partial(fused, case.x), partial(refused, case._x.float()))]
    with mock.patch.object(reporting, "find_bypassed", lambda: ["a", "b"]):
        lines.append(last_line(partial(fused, case.x)))
    set_overlap(False)
    lines.append(last_line(case.forward))
    if dist.get_rank() == 0:
        assert lines[0] == "Exposed transfer: not known, because no transfer came to mc2."
        assert all(re.match(r"Exposed transfer: at least .* This is no bound", line) for line in lines[1:])
        assert [line.rpartition("the transfers of ")[2] for line in lines[1:]] == [
            "calls that fell back to Megatron (1).",
            "linears that bypassed mc2 (2).",
            "layers that --mc2-compare has left to Megatron (all).",
        ]


@on_ranks(2, cpu_only=True)
def test_a_long_profile_keeps_only_sums_and_traces_its_first_steps(tmp_path):
    case, layer = Case("row"), torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(layer.parameters())
    with mock.patch.object(profiling, "_MOST_TRACED_STEPS", 2), contextlib.redirect_stdout(Printed()) as printed:
        profiling.Profile(tmp_path, steps=5)
        for step in range(5):
            assert not ranges.observer._unread
            assert torch.autograd._profiler_enabled() == (step < 2)
            layer(torch.ones(1))
            case.forward()
            optimizer.step()
    assert ranges.observer is None and not training_steps.FEATURE.is_applied
    trace = json.loads((tmp_path / f"rank{dist.get_rank()}.json").read_text())
    assert sum(event.get("name", "").startswith("mc2.matmul_reduce_scatter") for event in trace["traceEvents"]) == 2
    assert dist.get_rank() or printed.rows[0]["calls"] == "5"


ON_AN_NPU = """
import sys, torch, torch_npu, torch.distributed as dist, mc2
from torch_npu import npu
from mc2.core import ranges
from mc2.ops import timeline

def taking(seconds, function):
    return lambda *args, **kwargs: (npu.keep_busy(seconds), function(*args, **kwargs))[1]

torch_npu.npu_all_gather_base_mm = taking(4000, torch_npu.npu_all_gather_base_mm)
torch.mm = taking(1000, torch.mm)

class Layer(torch.nn.Linear):
    def forward(self, x):
        return mc2.column_parallel_linear(x, self.weight, group=None)

dist.init_process_group("hccl")
layer, x = Layer(256, 8).to("npu", torch.bfloat16), torch.ones(4, 256, device="npu").bfloat16().requires_grad_()
optimizer = torch.optim.SGD(layer.parameters())
with mc2.profile(sys.argv[1]):
    for step in range(12):
        npu.stalls.clear()
        layer(x).sum().backward()
        assert not npu.stalls, "the host stopped inside a step"
        optimizer.step()
        assert "wait" not in npu.stalls and len(ranges.observer._unread) < npu.BEHIND
    timeline._MOST_UNREAD = 60
    with torch.no_grad():
        for call in range(100):  # a job with no steps
            layer(x)
            assert "wait" not in npu.stalls and len(ranges.observer._unread) <= 60
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_on_an_npu_the_times_are_the_devices_and_nothing_waits_for_it(tmp_path):
    first, _ = map(succeeded, run_as_ranks(2, [sys.executable, "-c", ON_AN_NPU, tmp_path], [fake_npu.PATH]))
    row = Printed(first.stdout).row(r"all_gather_matmul 8x256x8 .*")
    assert (row["path"], row["calls"]) == ("ascend", "12")
    alone = float(row["matmul alone"])
    assert alone == pytest.approx(1e6, rel=0.01)
    assert float(row["waiting ms"]) == pytest.approx(float(row["total ms"]) - 12 * alone)
    assert float(row["ms a call"]) >= 4e6
