"""--mc2-compare in running jobs. The clock is fake, and an overlapped call of mc2's is what moves it."""

import argparse
import contextlib
import json
import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import mc2
from mc2.backends.ascend import limits
from mc2.core import state, training_steps
from mc2.core.log import logger
from mc2.ops import dispatch
from mc2.patches.monitor import step_meter
from tests.support import fake_npu, models, moe
from tests.support.models import Trainer, assert_agree
from tests.support.pool import device, on_ranks

pytestmark = pytest.mark.megatron
ARMS = "WW--" + "W-W--W"  # for N = 3: the warm-up, and then the pairs. W is a step with mc2


def overlapped_calls():
    return sum(entry.calls for entry in mc2.report() if entry.backend in ("pipelined", "ascend"))


class Job:
    """A step takes ``seconds``, times ``with_mc2`` if it overlapped anything."""

    def __init__(self, with_mc2):
        self.now, self.seconds, self.with_mc2, self.arms, self.said = 0.0, 1.0, with_mc2, "", ""
        self._calls = 0

    def step_ended(self):
        calls, self._calls = overlapped_calls() - self._calls, overlapped_calls()
        self.arms += "W" if calls else "-"
        self.now += self.seconds * (self.with_mc2 if calls else 1)

    def note(self, record):
        self.said += record.getMessage() + "\n"


@contextlib.contextmanager
def comparing(with_mc2=0.8, compare=3, **settings):
    job = Job(with_mc2)
    training_steps.listen(listener := training_steps.Listener(job.step_ended))
    with mock.patch.object(step_meter, "perf_counter", lambda: job.now), mock.patch.object(logger, "handle", job.note):
        try:
            mc2.enable(compare=compare, **settings)
            yield job
        finally:
            training_steps.stop_listening(listener)
            mc2.disable()


def everyones(value):
    dist.all_gather_object(values := [None] * dist.get_world_size(), value)
    return values


class Loop:
    """A script's own, around two linears."""

    def __init__(self):
        self.group = models.start()
        self.layers = models.build(num_layers=1).decoder.layers[0].mlp
        self.optimizer = torch.optim.SGD(self.layers.parameters(), lr=1e-3)

    def loss(self, length=4):
        return self.layers(torch.ones(length, 1, models.HIDDEN, device=device(), requires_grad=True))[0].sum()

    def run(self, steps, length=4):
        for _ in range(steps):
            self.loss(length).backward()
            self.optimizer.step()


@on_ranks(2)
@pytest.mark.parametrize(
    ("with_mc2", "word", "after"), [(0.8, "faster", "WW"), (1, "no difference", "WW"), (1.25, "slower", "--")]
)
def test_the_verdict_and_what_follows_it(with_mc2, word, after):
    loop = Loop()
    with comparing(with_mc2) as job:
        loop.run(12)
    result = mc2.comparison()
    assert job.arms == ARMS + after
    assert (result["verdict"], result["finished"], result["keeps_mc2"]) == (word, True, after == "WW")
    assert result["speedup"] == pytest.approx(1 / with_mc2)
    assert result["with_mc2"]["measured_ms"] == pytest.approx([1e3 * with_mc2] * 3)
    assert result["with_mc2"]["peak_bytes"] > 0 < result["without_mc2"]["peak_bytes"]
    assert everyones(json.dumps(result)) == [json.dumps(result)] * 2
    fate = "It keeps mc2." if after == "WW" else "It goes on without mc2's overlap."
    assert [job.said.count(text) for text in (f"Verdict: {word}.", fate)] == [dist.get_rank() == 0] * 2
    assert not any(module._forward_pre_hooks for module in loop.layers.modules())


@on_ranks(2)
def test_the_slowest_rank_counts_and_what_lies_between_steps_does_not():
    loop, is_first = Loop(), dist.get_rank() == 0
    with comparing(0.5 if is_first else 1.25) as job:
        for step in range(10):
            loop.run(1)
            with torch.no_grad():
                loop.loss(length=64)
            job._calls = overlapped_calls()
            job.now += 7 * step  # evaluation
            # Rank 0 writes a checkpoint, and the other waits for it inside its next step.
            job.now += 100 * is_first
            job.seconds = 1 if is_first else 1 + 100 / (1.25 if (ARMS + "-")[step + 1] == "W" else 1)
    result = mc2.comparison()
    assert (result["with_mc2"]["step_ms"], result["without_mc2"]["step_ms"]) == pytest.approx((1250, 1000))
    assert result["verdict"] == "slower"


@on_ranks(2)
def test_longer_steps_in_the_arm_with_mc2_do_not_make_it_slower():
    loop, lengths = Loop(), random.Random(1)
    with comparing(0.9, compare=6) as job:
        for _ in range(16):
            job.seconds = length = lengths.randint(2, 12) + 4 * state.overlaps
            loop.run(1, length)
    result = mc2.comparison()
    assert sum(result["with_mc2"]["measured_ms"]) > sum(result["without_mc2"]["measured_ms"])
    assert (result["verdict"], result["speedup"]) == ("faster", pytest.approx(1 / 0.9))


@on_ranks(2)
@pytest.mark.parametrize("cause", ["check", "tune"])
def test_a_step_with_a_new_shape_to_check_or_tune_is_not_timed(cause, tmp_path):
    loop = Loop()
    with (
        mock.patch("mc2.ops.tuning._time", lambda call, plans, execute: {plans[0]: 1.0}),
        comparing(**{cause: 1 if cause == "check" else tmp_path / "plans.json"}) as job,
    ):
        loop.run(5)
        loop.run(1, length=16)  # the arm without mc2 leaves this shape for the other
        job.seconds = 100
        loop.run(1, length=16)
        job.seconds = 1
        loop.run(5, length=16)
    assert job.arms == ARMS[:6] + "WW" + ARMS[6:]
    assert mc2.comparison()["with_mc2"]["measured_ms"] == pytest.approx([800] * 3)


@on_ranks(2)
def test_neither_a_finished_check_nor_a_change_of_arm_makes_a_timed_step_choose_its_plans_again():
    loop = Loop()
    with comparing(check=1):
        loop.run(2)
        with mock.patch.object(dispatch, "choose", side_effect=AssertionError):
            loop.run(8)
    assert mc2.comparison()["finished"]


@on_ranks(2)
def test_attention_is_fused_and_checked_in_the_arm_without_mc2_and_that_step_is_not_timed():
    from mc2.spec import gpt_layer_spec

    loop = Loop()
    attention = models.build(spec=gpt_layer_spec, num_layers=1).decoder.layers[0].self_attention
    with comparing(check=1) as job:
        loop.run(5)
        attention(torch.ones(4, 1, models.HIDDEN, device=device()), None)
        loop.run(8)
    assert job.arms == ARMS[:6] + "W" + ARMS[4:] and mc2.comparison()["finished"]


@on_ranks(2, cpu_only=True)
def test_a_profile_comes_first_and_sees_only_mc2(tmp_path):
    loop = Loop()
    with comparing(profile=tmp_path, profile_steps=2) as job:
        loop.run(12)
    assert job.arms == "WW" + ARMS and mc2.comparison()["finished"]


@on_ranks(2, cpu_only=True)
def test_a_step_that_one_rank_skips_for_an_overflow_is_timed_by_none():
    loop, scaler = Loop(), torch.amp.GradScaler("cpu", init_scale=1)
    with comparing() as job:
        for step in range(13):
            loop.optimizer.zero_grad()
            scaler.scale(loop.loss()).backward()
            if step == 5 and dist.get_rank() == 1:
                loop.layers.linear_fc1.weight.grad.fill_(torch.inf)
            scaler.step(loop.optimizer)
            scaler.update()
    assert job.arms == ARMS[:6] + "W" + ARMS[4:] and mc2.comparison()["finished"]


@on_ranks(2)
def test_a_backward_follows_its_forward_across_a_change_of_arm():
    loop = Loop()
    expected = torch.autograd.grad(loop.loss(), weight := loop.layers.linear_fc1.weight)
    loop.optimizer = torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))])
    with comparing():
        for arm in ARMS:
            before, loss = overlapped_calls(), loop.loss()
            between = overlapped_calls()
            loop.optimizer.step()
            torch.testing.assert_close(torch.autograd.grad(loss, weight), expected)
            assert (before < between, between < overlapped_calls()) == (arm == "W",) * 2


@on_ranks(2)
@pytest.mark.parametrize(
    ("steps", "said"), [(0, "timed nothing"), (3, "timed nothing"), (6, "No verdict"), (9, "timed only 2 of 3 steps")]
)
def test_a_job_that_ends_early_reports_without_communicating(steps, said):
    loop = Loop()
    with comparing() as job:
        loop.run(steps)
        loop.loss()
        with mock.patch.object(step_meter.collectives, "share", side_effect=AssertionError):
            mc2.disable()
    assert job.said.count(said) == (dist.get_rank() == 0)
    assert not steps or (mc2.comparison()["finished"], mc2.comparison()["keeps_mc2"]) == (False, True)


@on_ranks(2)
def test_the_setting_takes_effect_whenever_it_is_assigned():
    loop = Loop()
    with comparing(1.25, compare=None) as job:
        loop.run(2)
        mc2.turbo_config.compare = 3
        loop.run(11)
        mc2.turbo_config.compare = 4
        loop.run(3)
        mc2.turbo_config.compare = None
        loop.run(2)
    assert job.arms == "WW" + ARMS + "-" + "-W-" + "-W"


@on_ranks(2)
def test_what_cannot_be_compared_is_refused():
    loop = Loop()
    with comparing(compare=3 + dist.get_rank()), pytest.raises(ValueError, match=r"have --mc2-compare \[3, 4\]"):
        loop.run(2)
    loop.layers.config.enable_cuda_graph = True
    with comparing(), pytest.raises(RuntimeError, match="Turn Megatron's CUDA graphs off"):
        loop.run(2)
    with pytest.raises(SystemExit):
        mc2.add_arguments(argparse.ArgumentParser()).parse_args(["--mc2-compare", "2"])


def train_alike(build, trainer=None, steps=range(7), tolerance=1e-4, **settings):
    """The steps include every change of arm. Without settings, the right values are stock Megatron's."""
    if settings:
        mc2.enable(**settings)
    expected = Trainer(build(), **trainer or {}).run(steps)
    mc2.disable()
    mc2.report(reset=True)
    with comparing(**settings) as job:
        found = Trainer(build(), **trainer or {}).run(steps)
    assert_agree(found, expected, tolerance)
    assert everyones(job.arms) == [ARMS[: len(steps)]] * dist.get_world_size()
    return [entry for entry in mc2.report() if "--mc2-compare" in entry.reason]


@on_ranks(4)
def test_a_pipeline_with_recompute_trains_as_stock():
    models.start(tp=2, pp=2)
    options = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    assert not train_alike(lambda: models.build("llama", hidden_dropout=0.1, **options), steps=range(5))


@on_ranks(2)
def test_an_moe_with_chained_optimizers_trains_as_stock():
    models.start(tp=2, ep=2)
    trainer = {"overlap": True, "distributed_optimizer": True}
    assert not train_alike(lambda: models.build("moe", num_layers=1), trainer, range(5))


@on_ranks(2, cpu_only=True)
@pytest.mark.parametrize("feature", ["lora", "int8", "fused_loss", "fp8"])
def test_what_changes_the_model_or_its_memory_stays_on_in_both_arms(feature):
    models.start()

    def build():
        model = models.build("llama", num_layers=1, gradient_accumulation_fusion=True)
        model = mc2.lora.inject(model) if feature in ("lora", "int8") else model
        return mc2.quantize(model) if feature == "int8" else model

    settings = {"fused_loss": feature == "fused_loss", "precision": "fp8" if feature == "fp8" else "full"}
    kept = {(entry.operation, entry.dtype) for entry in train_alike(build, steps=range(5), **settings)}
    assert {
        "lora": ("all_gather", "float32"),
        "int8": ("all_gather_matmul", "float32 as int8"),
        "fused_loss": ("all_gather_cross_entropy", "float32"),
        "fp8": ("all_gather_matmul", "float32 as e4m3"),
    }[feature] in kept


@on_ranks(2, cpu_only=True)
@pytest.mark.parametrize("kind", ["sequential", "grouped"])
def test_the_experts_stay_in_fp8_without_the_overlap(kind):
    models.start(tp=1, ep=2)
    layer = moe.layer_of(moe.build(kind))
    x, optimizer, results = moe.tokens(layer), torch.optim.SGD(layer.parameters(), lr=0), []
    full = moe.results(layer, x)["output"]
    with comparing(precision="fp8") as job:
        for _ in range(5):
            results.append(moe.results(layer, x)["output"])
            optimizer.step()
    assert job.arms == ARMS[:5] and torch.equal(results[4], results[0])
    assert models.relative_error(results[2], results[0]) < models.relative_error(results[2], full) / 3


@on_ranks(2, cpu_only=True)
def test_an_a2s_operators_stay_with_their_group_and_run_in_one_arm_only():
    group = models.start()
    layers = (
        models.build(dtype=torch.bfloat16, hidden_size=512, ffn_hidden_size=512, num_layers=1).decoder.layers[0].mlp
    )
    optimizer, counts = torch.optim.SGD(layers.parameters(), lr=0), []
    groups = len(dist.distributed_c10d._world.pg_map)
    with fake_npu.installed() as fake, comparing(backend="ascend"):
        for _ in ARMS:
            layers(torch.ones(2, 1, 512, dtype=torch.bfloat16))[0].sum().backward()
            optimizer.step()
            counts.append(len(fake.calls))
            fake.calls.clear()
        assert {holder: agreed.refusal for holder, agreed in limits.agreements.items()} == {group: None}
    assert counts == [3 * (arm == "W") for arm in ARMS] and len(dist.distributed_c10d._world.pg_map) == groups
