"""The embedding's scatter and its gather in backward."""

import contextlib

import pytest
import torch
import torch.distributed as dist

import mc2
from tests.support import models, strict_transport
from tests.support.models import Trainer, assert_agree
from tests.support.pool import device, on_ranks
from tests.support.timeline import timeline
from tests.support.unsharded import assert_same, integers

pytestmark = pytest.mark.megatron


def embedding_of(table, dtype, **options):
    from megatron.core.models.common.embeddings.language_model_embedding import LanguageModelEmbedding

    config = models.config(dtype, hidden_size=table.shape[1], **options)
    layer = LanguageModelEmbedding(config, len(table), 8, "rope").word_embeddings.to(device())
    layer.weight.data.copy_(table.chunk(dist.get_world_size())[dist.get_rank()])
    return layer


@on_ranks(2, 4, cpu_only=True)
@pytest.mark.parametrize(("dtype", "fusion"), [(torch.float32, False), (torch.bfloat16, False), (torch.bfloat16, True)])
def test_it_gives_the_unsharded_lookup_and_gradient(dtype, fusion):
    models.start()
    rank, world = dist.get_rank(), dist.get_world_size()
    table, grad = integers(16, 8).requires_grad_(), integers(4 * world, 3, 8, seed=1)
    ids = torch.randint(9, (3, 4 * world), generator=torch.Generator().manual_seed(0))  # some ranks own none
    expected = table[ids.t()]
    expected.backward(grad)
    for schedule in ("collective", "direct", "chunked", "serial"):
        mc2.enable(schedule=schedule, chunks=2, check=int(schedule == "direct"))
        layer = embedding_of(table, dtype, gradient_accumulation_fusion=fusion)
        layer.weight.main_grad = torch.zeros(layer.weight.shape)
        with strict_transport.on("cuda") if schedule != "serial" else contextlib.nullcontext():
            with timeline(work="aten::index_select") as events:
                out = layer(ids)
            out.backward(grad.chunk(world)[rank].to(dtype))
        assert_same(out, expected.chunk(world)[rank])
        assert_same(layer.weight.main_grad + layer.weight.grad, table.grad.chunk(world)[rank])
        assert not (layer.weight.grad if fusion else layer.weight.main_grad).any()
        assert schedule != "collective" or events == ["mm", "send0", "mm", "send1", "mm", "wait0", "wait1"]
    backward = "all_gather" if (dtype, fusion) == (torch.bfloat16, False) else "all_gather_lookup"
    assert {(e.layer, e.operation) for e in mc2.report()} == {
        ("word_embeddings", name) for name in ("lookup_reduce_scatter", backward)
    }


@on_ranks(2)
def test_a_nan_in_a_row_that_no_token_names_stays_out_and_a_hook_sees_the_gradient():
    models.start()
    mc2.enable()
    table, seen = integers(16, 8), []
    table[9] = torch.nan  # where rank 1 looks for token 1
    layer = embedding_of(table, torch.float32, gradient_accumulation_fusion=True)
    layer.weight.main_grad = torch.zeros_like(layer.weight)
    layer.weight.register_hook(seen.append)
    out = layer(torch.tensor([[1, 0, 8, 1]], device=device()))
    out.sum().backward()
    assert out.isfinite().all()
    assert seen[0].sum() == 8 * (3 if dist.get_rank() == 0 else 1)
    assert not layer.weight.main_grad.any()


@on_ranks(2)
@pytest.mark.parametrize("fusion", [False, True])
def test_a_tied_model_with_rotary_positions_trains_as_stock(fusion):
    models.start()

    def train(**options):
        model = models.build("llama", **options)
        model.share_embeddings_and_output_weights, model.output_layer.weight = True, None
        model.embedding.word_embeddings.weight.zero_out_wgrad = True
        return Trainer(model, overlap=True).run()

    stock = train()
    mc2.enable(chunks=2)
    assert_agree(train(gradient_accumulation_fusion=fusion), stock)
    assert {"lookup_reduce_scatter", "all_gather_lookup"} <= {entry.operation for entry in mc2.report()}


@on_ranks(2)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_learned_positions_are_added_to_the_shard_and_get_their_whole_gradient(dtype):
    models.start()
    layer = models.build(dtype=dtype, hidden_dropout=0.25).embedding
    ids, positions = models.tokens()[:, :8], torch.arange(8, device=device())[None]

    def results():
        models.start()  # which seeds the dropout
        layer.zero_grad()
        out = layer(ids, positions)
        out.backward(integers(*out.shape, seed=dist.get_rank()).to(out))
        return {"out": out.detach(), **{name: p.grad for name, p in layer.named_parameters() if p.requires_grad}}

    for frozen in (None, layer.word_embeddings, layer.position_embeddings):
        for table in (layer.word_embeddings, layer.position_embeddings):
            table.requires_grad_(table is not frozen)
        mc2.disable()
        stock = results()
        mc2.enable(chunks=2, check=1)
        assert_agree(results(), stock, tolerance=1e-6 if dtype == torch.float32 else 1e-2)
        assert "lookup_reduce_scatter" in {entry.operation for entry in mc2.report(reset=True)}
    layer.word_embeddings.register_forward_hook(lambda *_: None)  # it expects every token's row
    assert_agree(results(), stock, tolerance=0)
    assert [(entry.backend, entry.overlapped) for entry in mc2.report()] == [("megatron", False)]


@on_ranks(2)
def test_the_tables_are_met_in_megatrons_order_and_an_fp32_one_keeps_its_precision():
    models.start()
    layer, met = models.build(dtype=torch.bfloat16).embedding, []
    ids, positions = models.tokens()[:, :8], torch.arange(8, device=device())[None]
    for table in (layer.word_embeddings, layer.position_embeddings):
        table.register_forward_pre_hook(lambda table, _: met.append(table))  # as DDP's wait for the weights is
    mc2.enable()
    layer(ids, positions)
    assert mc2.report() and met == [layer.word_embeddings, layer.position_embeddings]
    layer.position_embeddings.float()
    assert layer(ids, positions).dtype == torch.float32
