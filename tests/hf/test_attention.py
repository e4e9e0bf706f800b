"""The attention of mc2.hf.load against transformers', and its other layer specs."""

import itertools

import pytest
import torch
from safetensors.torch import load_file, save_file

import mc2
from tests.support import hf_models, models
from tests.support.hf_models import WORDS, assert_logits
from tests.support.pool import device, on_ranks, run_on

pytestmark = [hf_models.needs_hf, pytest.mark.megatron]
on_two = pytest.mark.parametrize("world", [2])


def local_spec(*args, **options):
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec

    return get_gpt_layer_local_spec(*args, normalization="RMSNorm", **options)


def errors_in_bf16(folder, expected):
    models.start()
    both = mc2.hf.load(folder), mc2.hf.load(folder, layer_spec=local_spec())
    return [models.relative_error(hf_models.our_logits(x.eval())[..., :WORDS], torch.tensor(expected)) for x in both]


@on_two
def test_scores_near_a_thousand_are_as_exact_in_bf16_as_transformers(world, tmp_path):
    """Qwen2's biases give one head such scores. bf16 holds them to the nearest 4, and softmax needs the differences."""
    import transformers

    folder = hf_models.write(
        tmp_path, "qwen2", torch.bfloat16, num_attention_heads=2, num_key_value_heads=2, rope_theta=1e6
    )
    tensors = load_file(folder / "model.safetensors")
    for name in ("q_proj", "k_proj"):  # in the first head's feature that RoPE turns the least
        tensors[f"model.layers.0.self_attn.{name}.weight"][7] = 0
        tensors[f"model.layers.0.self_attn.{name}.bias"][7] = 64  # 64 * 64 / sqrt(16) = 1,024
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    expected = hf_models.their_logits(folder)
    with torch.no_grad():
        theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, torch_dtype=torch.bfloat16)
        their_error = models.relative_error(theirs(hf_models.tokens()).logits, torch.tensor(expected))
    fused, unfused = run_on(world, errors_in_bf16, folder=folder, expected=expected)[0]
    print(f"transformers {their_error:.3f}, fused {fused:.3f}, unfused {unfused:.3f}")
    assert fused < 2 * their_error < unfused / 5


@torch.no_grad()
def padded_packed_and_cached(folder, expected):
    from megatron.core.inference.contexts import StaticInferenceContext
    from megatron.core.packed_seq_params import PackedSeqParams

    models.start()
    model, rows = mc2.hf.load(folder, sequence_parallel=False).eval(), hf_models.tokens().to(device())

    def logits(tokens, mask=None, **options):
        return model(tokens, None, mask, runtime_gather_output=True, **options)[..., :WORDS].cpu()

    def assert_same(found, wanted):
        torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)

    expected = torch.tensor(expected)
    is_pad = torch.arange(16, device=device()) < torch.tensor([[0], [6]], device=device())
    found = logits(torch.stack([rows[0], rows[1].roll(6)]), is_pad[:, None, None])
    assert_same(found[0], expected[0])
    assert_same(found[1, 6:], expected[1, :10])

    sums = torch.tensor([0, 9, 25], dtype=torch.int32, device=device())
    packing = PackedSeqParams("thd", sums, sums, max_seqlen_q=16, max_seqlen_kv=16)
    found = logits(torch.cat([rows[0, :9], rows[1]])[None], packed_seq_params=packing)
    assert_same(found[0], torch.cat([expected[0, :9], expected[1]]))

    cache = StaticInferenceContext(2, 16)
    cache.materialize_only_last_token_logits = False
    for start, stop in itertools.pairwise([0, 7, 8, 13, 14, 16]):
        cache.sequence_len_offset = start
        found = logits(rows[:, start:stop], inference_context=cache)
        assert_same(found, expected[:, stop - found.shape[1] : stop])


@on_two
def test_padding_packing_and_a_cache_give_each_sequence_its_own_logits(world, tmp_path):
    folder = hf_models.write(tmp_path, "qwen2", use_sliding_window=True, sliding_window=5, max_window_layers=1)
    run_on(world, padded_packed_and_cached, folder=folder, expected=hf_models.their_logits(folder))


def other_specs(folder, expected):
    from mc2.spec import FusedAttention, get_gpt_layer_spec

    for layout in ({"tp": 1, "pp": 2}, {"tp": 2}):
        models.start(**layout)
        for spec_of, is_fused in ((local_spec, False), (get_gpt_layer_spec, True)):
            model = mc2.hf.load(folder, layer_spec=[spec_of(experts, qk_layernorm=True) for experts in (None, 4)])
            assert {type(x.self_attention.core_attention) is FusedAttention for x in model.decoder.layers} == {is_fused}
            assert_logits(model.eval(), expected)
    for wrong in ("local", [local_spec()], get_gpt_layer_spec):
        with pytest.raises(ValueError, match="one for each of the model's 2 layers"):
            mc2.hf.load(folder, layer_spec=wrong)
    with pytest.raises(ValueError, match=r"the model has decoder.layers.1.mlp.linear_fc1.weight, and .* has nothing"):
        mc2.hf.load(folder, layer_spec=local_spec(qk_layernorm=True))


@on_two
def test_a_layer_spec_of_the_users_gives_the_same_model(world, tmp_path):
    folder = hf_models.write(tmp_path, "qwen3_moe", mlp_only_layers=[0], use_sliding_window=True, sliding_window=64)
    run_on(world, other_specs, folder=folder, expected=hf_models.their_logits(folder))


@on_ranks(2)
def test_checkpoints_are_those_of_megatrons_attention(bases):
    from mc2.spec import FusedAttention

    models.start()
    fused, unfused = (mc2.hf.load(bases["llama"], layer_spec=spec) for spec in (None, local_spec()))
    assert type(fused.decoder.layers[0].self_attention.core_attention) is FusedAttention
    assert list(fused.state_dict()) == list(unfused.state_dict())
    ours, theirs = (x.sharded_state_dict(metadata=models.metadata()) for x in (fused, unfused))
    assert {name: x.key for name, x in ours.items()} == {name: x.key for name, x in theirs.items()}
