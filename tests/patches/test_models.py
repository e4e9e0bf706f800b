"""Whole Megatron models: fused against stock, over several optimizer steps."""

import pytest
import torch
import torch.distributed as dist

import mc2
from tests.support import fake_npu, models
from tests.support.models import Trainer, assert_agree
from tests.support.pool import on_ranks
from tests.support.unsharded import paths

pytestmark = pytest.mark.megatron


def compare(family, trainer=None, fused_only=None, **options):
    stock = Trainer(models.build(family, **options), **trainer or {}).run()
    assert not mc2.report()
    mc2.enable(chunks=3)
    fused = Trainer(models.build(family, **options, **fused_only or {}), **trainer or {}).run()
    assert_agree(fused, stock)
    assert {entry.operation for entry in mc2.report() if entry.overlapped and "matmul" in entry.operation} == {
        "all_gather_matmul",
        "matmul_reduce_scatter",
    }


@on_ranks(2, 4)
@pytest.mark.parametrize("family", models.FAMILIES)
def test_fp32_training_agrees_with_stock(family):
    models.start()
    compare(family)


@on_ranks(2)
@pytest.mark.parametrize("family", ["gpt", "llama", "bert", "t5", "prompt"])
def test_training_without_sequence_parallelism_agrees_with_stock(family):
    models.start()
    stock = Trainer(models.build(family, sequence_parallel=False)).run()
    mc2.enable(chunks=3, check=1)
    fused = Trainer(models.build(family, sequence_parallel=False, gradient_accumulation_fusion=True)).run()
    assert_agree(fused, stock)
    assert {entry.operation for entry in mc2.report() if entry.backend == "pipelined"} == {"matmul_all_reduce"}


@on_ranks(4)
@pytest.mark.parametrize("family", ["moe", "moe-overlap"])
def test_expert_parallel_training_agrees_with_stock(family):
    models.start(tp=2, ep=2)
    compare(family, fused_only={"gradient_accumulation_fusion": True})


@pytest.mark.slow
@on_ranks(2, 4, cpu_only=True)
@pytest.mark.parametrize("family", models.FAMILIES)
def test_bf16_is_as_close_to_float64_as_stock_is(family):
    models.start()
    # Every token goes to all experts: rounding can otherwise send one elsewhere, which outweighs all other errors.
    options = {"moe_router_topk": 4} if family.startswith("moe") else {}
    narrow, wide = (models.build(family, dtype=dtype, **options) for dtype in (torch.bfloat16, torch.float64))
    optimizer = torch.optim.SGD(narrow.parameters(), lr=0.05)
    squared = torch.zeros(2, dtype=torch.float64)
    for step in range(3):
        wide.load_state_dict(narrow.state_dict())
        exact = models.gradients(wide, models.tokens(step))
        for fused in (0, 1):
            mc2.enable(chunks=3) if fused else mc2.disable()
            found = models.gradients(narrow, models.tokens(step))
            squared[fused] += sum(models.relative_error(found[name], exact[name]) ** 2 for name in exact)
        mc2.disable()
        optimizer.step()
    dist.all_reduce(squared)
    stock_error, fused_error = squared.sqrt()
    assert 0 < fused_error <= 1.1 * stock_error


@on_ranks(4)
@pytest.mark.parametrize("distributed_optimizer", [False, True])
@pytest.mark.parametrize("fusion", [False, True])
def test_ddp_with_overlapped_reduction(distributed_optimizer, fusion):
    models.start(tp=2)
    trainer = {"overlap": True, "distributed_optimizer": distributed_optimizer}
    compare("gpt", trainer, {"gradient_accumulation_fusion": fusion})


@on_ranks(2)
@pytest.mark.parametrize("recompute", [{"recompute_method": "uniform", "recompute_num_layers": 1}, {}])
def test_full_and_selective_recompute_with_dropout(recompute):
    models.start()
    granularity = "full" if recompute else "selective"
    compare("gpt", recompute_granularity=granularity, **recompute, hidden_dropout=0.1, attention_dropout=0.1)


@on_ranks(8)
def test_tensor_pipeline_and_data_parallel_together():
    models.start(tp=2, pp=2)
    trainer = {"overlap": True, "distributed_optimizer": True}
    compare("llama", trainer, {"gradient_accumulation_fusion": True}, deallocate_pipeline_outputs=True)


@on_ranks(2)
@pytest.mark.parametrize("fused_first", [True, False])
def test_a_checkpoint_resumes_on_the_other_side_of_the_flag(fused_first, tmp_path):
    models.start()
    mc2.enable() if fused_first else mc2.disable()
    first = Trainer(models.build())
    first.run(range(2))
    models.save_checkpoint(first.model, tmp_path)
    expected = first.step(2)

    mc2.disable() if fused_first else mc2.enable()
    model = models.build(seed=1)
    models.load_checkpoint(model, tmp_path)
    assert_agree(Trainer(model).step(2), expected)


@on_ranks(4)
def test_two_runs_give_the_same_bits():
    models.start()
    mc2.enable(backend="pipelined", chunks=2)
    assert_agree(Trainer(models.build()).run(), Trainer(models.build()).run(), tolerance=0)


@on_ranks(2, cpu_only=True)
def test_a_gpt_through_the_ascend_backend():
    models.start()
    model = models.build(dtype=torch.bfloat16, hidden_size=512, ffn_hidden_size=512, num_layers=1, init_method_std=0.02)
    stock = models.gradients(model, models.tokens())
    with fake_npu.installed() as fake:
        mc2.enable(backend="ascend", check=1)
        assert_agree(models.gradients(model, models.tokens()), stock, tolerance=0.02)
    assert len(fake.calls) == 5 + 2  # every forward, and the two row layers' backward
    assert paths() == {"ascend", "pipelined"}
