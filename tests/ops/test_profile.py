"""mc2.profile()."""

import contextlib
import io
import json
import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import mc2
from mc2.core.log import logger
from tests.support.pool import on_ranks
from tests.support.unsharded import Case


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
