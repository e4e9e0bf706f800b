"""The Llama example's plan against the unsharded model, with transformers and peft."""

import copy
import importlib.util
from collections import Counter

import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard

import mc2
from tests.support.plain_torch import mesh_of, needs_fsdp2, whole
from tests.support.pool import on_ranks

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("peft"), reason='pip install ".[hf]"')
HIDDEN = 32


def llamas(mesh, lora=None, **config):
    """A sharded model, and the same one whole."""
    import peft
    from transformers import LlamaConfig, LlamaForCausalLM

    from examples.hf_llama import parallelize

    torch.manual_seed(0)
    sizes = {"vocab_size": 70, "hidden_size": HIDDEN, "intermediate_size": 48, "num_hidden_layers": 2}
    config = LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, initializer_range=0.2, **config)
    model = llama = LlamaForCausalLM(config)
    if lora is not None:
        options = {"r": 3, "target_modules": "all-linear", "init_lora_weights": False, "task_type": "CAUSAL_LM"}
        model = peft.get_peft_model(llama, peft.LoraConfig(**options | lora))
    unsharded = copy.deepcopy(model)
    parallelize(llama, mesh)
    return model, unsharded


def batch(length, seed=0):
    tokens = torch.randint(1, 70, (2, length), generator=torch.Generator().manual_seed(seed))
    mask = torch.ones_like(tokens)
    tokens[0, :2] = mask[0, :2] = 0
    return {"input_ids": tokens, "attention_mask": mask}


def train(model, length):
    optimizer, record = torch.optim.SGD(model.parameters(), lr=0.01), []
    for step in range(2):
        optimizer.zero_grad()
        inputs = batch(length, step)
        loss = model(**inputs, labels=inputs["input_ids"], use_cache=False).loss
        loss.backward()
        record += [loss, {name: whole(p.grad) for name, p in model.named_parameters() if p.requires_grad}]
        optimizer.step()
    return record


def assert_trains_alike(model, unsharded, length):
    torch.testing.assert_close(train(model, length), train(unsharded, length), atol=2e-5, rtol=1e-4)


def transfers_of_hidden_states():
    counts = Counter()
    for entry in mc2.report():
        if (entry.k if entry.operation.startswith("all_gather") else entry.n) == HIDDEN:
            counts[entry.direction, entry.operation] += entry.calls
    return counts


@on_ranks(2, cpu_only=True)
@pytest.mark.parametrize("lora", [None, {}])
def test_two_layers_make_four_gathers_and_train_as_the_unsharded_model(lora):
    model, unsharded = llamas(mesh_of(), lora, tie_word_embeddings=True, attention_bias=True)
    assert_trains_alike(model, unsharded, 8)
    steps, head = 2, 1
    expected = {
        ("forward", "all_gather_matmul"): 4 + head,
        ("forward", "matmul_reduce_scatter"): 4,
        ("backward", "all_gather_matmul"): 4,
        # Nothing before the first layer trains under LoRA, and a frozen weight needs no input.
        ("backward", "matmul_reduce_scatter"): (4 if lora is None else 3) + head,
        ("backward", "all_gather"): 4 + head if lora is None else 0,
    }
    assert transfers_of_hidden_states() == Counter({key: steps * count for key, count in expected.items()})
    if lora is not None:
        placements = {name.split("self_attn.")[-1]: p.placements for name, p in model.named_parameters()}
        factors = [placements[f"{linear}_proj.lora_{factor}.default.weight"] for linear in "qo" for factor in "AB"]
        assert factors == [(Replicate(),), (Shard(0),), (Shard(1),), (Replicate(),)]


@on_ranks(2, cpu_only=True)
@pytest.mark.parametrize(
    ("lora", "reentrant"), [(None, False), ({"target_modules": ["q_proj", "v_proj", "down_proj", "lm_head"]}, True)]
)
def test_checkpointing_at_a_length_that_the_mesh_does_not_divide(lora, reentrant):
    model, unsharded = llamas(mesh_of(), lora, pad_token_id=0)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    if reentrant:
        model.enable_input_require_grads()  # transformers 4 leaves this to the caller
    assert_trains_alike(model.train(), unsharded, 7)


@on_ranks(2, cpu_only=True)
def test_generation_with_adapters_and_after_merging_them():
    model, unsharded = llamas(mesh_of(), {}, pad_token_id=0)

    def generated(model):
        out = model.eval().generate(**batch(5), max_new_tokens=3, return_dict_in_generate=True, output_logits=True)
        return out.sequences, out.logits

    expected = generated(unsharded)
    torch.testing.assert_close(generated(model), expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(generated(model.merge_and_unload()), expected, atol=1e-4, rtol=1e-4)


@needs_fsdp2
@on_ranks(2, cpu_only=True)
def test_lora_under_fsdp2():
    mesh = mesh_of(1, 2, names=("dp", "tp"))
    model, unsharded = llamas(mesh["tp"], {})
    for module in (*model.get_base_model().model.layers, model):
        fully_shard(module, mesh=mesh["dp"])
    assert_trains_alike(model, unsharded, 8)


@on_ranks(2, cpu_only=True)
def test_dora_is_refused():
    with pytest.raises(TypeError, match="not a variant such as DoRA"):
        llamas(mesh_of(), {"use_dora": True})
