"""--mc2-tune and its file."""

import json
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch.distributed as dist

import mc2
from mc2.core.call import REFERENCE, BackendPlan
from mc2.ops import plan_file, tuning
from tests.support import fake_npu
from tests.support.pool import on_ranks
from tests.support.unsharded import Case

VERSION_1 = """{"version": 1, "plans": {"Ascend910B2, hccl, 8 ranks": {
"all_gather_matmul rows<=4096 k=8192 n=1280 bfloat16":
{"backend": "pipelined", "schedule": "collective", "chunks": 2, "milliseconds": {"ascend": 1.5}}}}}"""
MACHINE, SHAPE = "Ascend910B2, hccl, 8 ranks", "all_gather_matmul rows<=4096 k=8192 n=1280 bfloat16"


def path_taken(file, **case):
    """The path of a forward pass in a new group, which has agreed on nothing yet. It must be alike on all ranks."""
    mc2.report(reset=True)
    with mc2.turbo_config.override(tune=file):
        Case("row", trains="", group=dist.new_group(), **case).check()
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, mc2.report()[0].path)
    assert len(set(everyone)) == 1
    return everyone[0]


def rewrite(source, target, **plan):
    document = json.loads(source.read_text())
    for shapes in document["plans"].values():
        for entry in shapes.values():
            entry.update(plan)
    dist.barrier()
    target.write_text(json.dumps(document))


@on_ranks(2)
def test_the_fastest_is_kept_and_reused_for_its_bucket(tmp_path):
    file, winner = tmp_path / "new folder" / "plans.json", BackendPlan("pipelined", "collective", 4)
    with mock.patch.object(tuning, "_time", lambda call, plans, _: {plan: 2.0 - (plan == winner) for plan in plans}):
        assert path_taken(file, rows=4) == str(winner)
    ((machine, shapes),) = json.loads(file.read_text())["plans"].items()
    assert machine.endswith(", 2 ranks")
    assert list(shapes) == ["matmul_reduce_scatter rows<=32 k=8 n=6 float32"]
    with mock.patch.object(tuning, "_time", side_effect=AssertionError):
        assert path_taken(file, rows=5) == str(winner)
        with mc2.turbo_config.override(backend="reference"):
            assert path_taken(file) == "reference"


@on_ranks(4, cpu_only=True)
def test_ranks_that_see_different_files_or_none_agree(tmp_path):
    rank = dist.get_rank()
    path_taken(tmp_path / "shared.json")
    own = tmp_path / f"{rank}.json"
    rewrite(tmp_path / "shared.json", own, backend="pipelined", schedule="direct", chunks=5 + rank)
    if rank in (0, 3):
        own.unlink()
    assert path_taken(own) == "pipelined (direct x6)"

    rewrite(tmp_path / "shared.json", own, backend="ascend", schedule="", chunks=1)
    with fake_npu.installed() as fake:  # a stored plan never overrides the operators' limits
        assert path_taken(own) != "ascend"
    assert not fake.calls


@on_ranks(2)
def test_a_file_that_is_damaged_on_one_rank_stops_all_and_is_left_alone(tmp_path):
    file = tmp_path / f"{dist.get_rank()}.json"
    (tmp_path / "1.json").write_text(VERSION_1[:50])
    dist.barrier()
    with pytest.raises(ValueError, match=r"on rank 1 .*1\.json is damaged"):
        path_taken(file)
    assert (tmp_path / "1.json").read_text() == VERSION_1[:50]


@on_ranks(8)
def test_groups_that_tune_at_once_lose_nothing(tmp_path):
    mc2.turbo_config.tune = tmp_path / "plans.json"
    group, _ = dist.new_subgroups(2)
    Case("row", k=1 + dist.get_rank() // 2, trains="", group=group).check()
    dist.barrier()
    (shapes,) = json.loads((tmp_path / "plans.json").read_text())["plans"].values()
    assert len(shapes) == 4


def test_many_writers_lose_nothing(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda i: plan_file.add(tmp_path / "p.json", MACHINE, str(i), REFERENCE, {}), range(32)))
    assert all(plan_file.read(tmp_path / "p.json", MACHINE, str(i)) == REFERENCE for i in range(32))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_version_1_opens_as_any_editor_saves_it(encoding, tmp_path):
    (tmp_path / "p.json").write_text(VERSION_1, encoding, newline="\r\n")
    assert plan_file.read(tmp_path / "p.json", MACHINE, SHAPE) == BackendPlan("pipelined", "collective", 2)


def test_version_1_keeps_the_schedule_that_won_in_either_meaning_of_collective(tmp_path):
    def entry(*timed):
        timings = {f"pipelined ({schedule} x2)": 1.0 + index for index, schedule in enumerate(timed)}
        return {"backend": "pipelined", "schedule": timed[0], "chunks": 2, "milliseconds": timings}

    cases = {  # what is stored, and what it means
        "all_gather_matmul early": (entry("collective", "direct"), entry("chunked", "direct")),
        "matmul_reduce_scatter early": (entry("direct", "collective"), entry("direct", "chunked")),
        "all_gather_matmul late": (entry("collective", "chunked"),) * 2,
        "matmul_all_reduce either": (entry("collective", "direct"),) * 2,
    }
    stored, meant = ({shape: case[index] for shape, case in cases.items()} for index in (0, 1))
    file = tmp_path / "p.json"
    file.write_text(json.dumps({"version": 1, "plans": {MACHINE: stored}}))
    for shape in cases:
        assert plan_file.read(file, MACHINE, shape).schedule == meant[shape]["schedule"]

    new = BackendPlan("pipelined", "collective", 2)
    plan_file.add(file, "another", SHAPE, new, {str(new): 1.0})
    assert json.loads(file.read_text()) == {
        "version": 2,
        "plans": {MACHINE: meant, "another": {SHAPE: entry("collective")}},
    }
    assert plan_file.read(file, "another", SHAPE) == new


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 3', "format version 3"),
        ('"chunks": 2', '"chunks": 0', "damaged"),
        ('"collective"', '"ring"', "damaged"),
        ('"plans"', '"other"', "damaged"),
        (VERSION_1, "[]", "damaged"),
    ],
)
def test_an_unusable_file_is_named_and_never_overwritten(old, new, message, tmp_path):
    file = tmp_path / "p.json"
    file.write_text(VERSION_1.replace(old, new))
    with pytest.raises(ValueError, match=rf"p\.json .*{message}"):
        plan_file.add(file, MACHINE, "another shape", REFERENCE, {})
    assert file.read_text() == VERSION_1.replace(old, new)
