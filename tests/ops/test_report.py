"""mc2.report(), and what a job is told of it."""

import argparse
from collections import Counter
from unittest import mock

import pytest
import torch

import mc2
from mc2.autograd.sums import sum_gradient
from mc2.core.log import logger
from tests.support import models
from tests.support.pool import on_ranks
from tests.support.unsharded import Case, paths


@on_ranks(2, cpu_only=True)
def test_the_report_counts_each_kind_of_call():
    for rows in (2, 5, 3):
        Case("column", rows=rows).forward()
    with mc2.turbo_config.override(backend="reference"):
        Case("row").forward()
    gather, scatter = mc2.report()
    assert gather[:9] == ("all_gather_matmul", (12, 30), 8, 6, "float32", 2, "pipelined", "pipelined (serial x1)", 3)
    assert "not on an NPU" in gather.reason
    assert (scatter.backend, scatter.calls, scatter.reason) == ("reference", 1, "chosen in the settings")
    assert "12..30 x 8 x 6" in str(mc2.report(reset=True))
    assert paths() == set()


@on_ranks(2, cpu_only=True)
def test_it_opens_with_how_much_was_overlapped_and_why_the_rest_was_not():
    Case("column", rows=256, middle=()).check()  # three transfers of 512 rows of 8 floats
    Case("row", rows=64, middle=(), n=8, trains="x").check()  # two of 128 such rows
    assert str(mc2.report()).splitlines()[0] == (
        "3 of 5 transfers were overlapped, with 85% of the bytes; "
        "the main reason for the rest is that there are too few rows to gain from cutting them into pieces."
    )
    assert [(entry.direction, entry.operation, entry.bytes, entry.overlapped) for entry in mc2.report()] == [
        ("forward", "all_gather_matmul", 512 * 32, True),
        ("backward", "all_gather", 512 * 32, True),
        ("backward", "matmul_reduce_scatter", 512 * 32, True),
        ("forward", "matmul_reduce_scatter", 128 * 32, False),
        ("backward", "all_gather_matmul", 128 * 32, False),
    ]
    assert mc2.report().fused_calls == 4


def messages_of_a_step(model):
    with mock.patch.object(logger, "handle") as handle:
        models.gradients(model, models.tokens())
        torch.optim.SGD(model.parameters()).step()
    return "\n".join(call.args[0].getMessage() for call in handle.call_args_list)


@pytest.mark.megatron
@on_ranks(2)
def test_layers_are_named_and_an_expert_is_not_blamed_on_the_tensor_parallel_size():
    models.start(tp=2, ep=2)
    mc2.enable(chunks=2)
    said = messages_of_a_step(models.build("moe", moe_token_dispatcher_type="alltoall"))
    named = {(entry.layer, entry.direction) for entry in mc2.report() if entry.overlapped}
    layers = ("linear_qkv", "linear_proj", "linear_fc1", "linear_fc2", "output_layer", "experts", "word_embeddings")
    layers += ("expert_probs",)
    assert named == {(layer, direction) for layer in layers for direction in ("forward", "backward")}
    assert {entry.reason for entry in mc2.report() if not entry.bytes} == {
        "an expert's transfers are made by its MoE layer"
    }
    assert ("with 99% of the bytes" in said) == (torch.distributed.get_rank() == 0)
    assert "--tensor-model-parallel-size" not in said


@pytest.mark.megatron
@on_ranks(2)
def test_a_job_that_resets_the_report_is_not_told_that_nothing_was_fused():
    models.start()
    mc2.enable()
    model = models.build()
    model.embedding.word_embeddings.weight.register_post_accumulate_grad_hook(lambda _: mc2.report(reset=True) and None)
    assert "no layer was fused" not in messages_of_a_step(model)


@pytest.mark.megatron
@on_ranks(2)
def test_the_warning_about_sequence_parallelism_comes_once():
    models.start()
    with mock.patch.object(logger, "handle") as handle:
        mc2.initialize_cfg_from_args(argparse.Namespace(use_mc2=True, sequence_parallel=False))
    said = "".join(call.args[0].getMessage() for call in handle.call_args_list)
    said += messages_of_a_step(models.build(sequence_parallel=False))
    assert said.count("Add --sequence-parallel") == (torch.distributed.get_rank() == 0)


@pytest.mark.megatron
@on_ranks(1)
def test_an_unknown_linear_is_named_unless_it_is_not_split():
    mc2.enable()
    with mock.patch.object(logger, "handle") as handle:
        for name, base in (("LinearNoTP", torch.nn.Linear), ("SharedExpertLinear", torch.nn.Identity)):
            torch.nn.Module().linear_fc1 = type(name, (base,), {"config": None})(1, 1)
    (shared,) = (call.args[0].getMessage() for call in handle.call_args_list)
    assert shared == "SharedExpertLinear (linear_fc1) is not one of Megatron's own linears, so it is not fused."


@pytest.mark.megatron
@on_ranks(2)
def test_expert_parallelism_alone_is_not_told_to_add_tensor_parallelism():
    models.start(tp=1, ep=2)
    mc2.enable(chunks=2)
    said = messages_of_a_step(models.build("moe"))
    assert ("the tensor-parallel size is 1" in said) == (torch.distributed.get_rank() == 0)
    assert "--tensor-model-parallel-size" not in said


@pytest.mark.megatron
@on_ranks(4)
def test_every_pipeline_stage_logs_its_own_lines():
    models.start(tp=2, pp=2)
    mc2.enable()
    with mock.patch.object(logger, "handle") as handle:
        models.Trainer(models.build()).step(0)
    said, rank = "".join(call.args[0].getMessage() for call in handle.call_args_list), torch.distributed.get_rank()
    assert [word for word in (f"on rank {rank},", "word_embeddings", "output_layer") if word in said] == {
        0: ["on rank 0,", "word_embeddings"],
        2: ["on rank 2,", "output_layer"],
    }.get(rank, [])


@on_ranks(2, cpu_only=True)
def test_the_sum_of_a_replicated_gradient_is_counted_as_exposed():
    sum_gradient(torch.ones(5, requires_grad=True), torch.distributed.group.WORLD).sum().backward()
    assert [(entry.operation, entry.bytes, entry.overlapped) for entry in mc2.report()] == [("all_reduce", 40, False)]


@pytest.mark.megatron
@on_ranks(2)
def test_an_embedding_and_an_moe_that_keep_megatrons_code_count_all_their_transfers():
    models.start(tp=2, ep=2)
    mc2.enable(moe=False)
    model = models.build("llama", **models.MOE, num_layers=1)
    model.embedding.word_embeddings.deterministic_mode = True
    models.gradients(model, models.tokens())
    exposed = Counter()
    for entry in mc2.report():
        exposed[entry.layer] += entry.calls * (entry.backend == "megatron" and entry.bytes > 0)
    assert +exposed == {"word_embeddings": 2, "experts": 4}
