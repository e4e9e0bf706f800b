"""What a checkpoint's files may and may not hold. No rank is needed to tell."""

import shutil
import sys

import pytest
import safetensors.torch
import torch

from mc2.hf.checkpoint import INDEX, SINGLE, Checkpoint
from tests.support import hf_models

pytestmark = hf_models.needs_hf
ROPE = {"rope_theta": 500.0, "rope_type": "default"}


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("llama", {"model_type": "gemma"}, "'gemma'.* llama, mistral, qwen2, qwen3, mixtral, qwen3_moe"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act = 'gelu'"),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ("llama", {"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "auto_map = 'own.Model'.* runs no code"),
        ("llama", {"is_causal": False}, "is_causal = False"),
        ("llama", {"rope_parameters": ROPE | {"rope_type": "proportional"}}, "rope_type = 'proportional'"),
        ("llama", {"rope_parameters": ROPE | {"partial_rotary_factor": 0.5}}, "partial_rotary_factor = 0.5"),
        ("llama", {"rope_parameters": ..., "partial_rotary_factor": 0.5}, "partial_rotary_factor = 0.5"),
        ("llama", {"hidden_size": "wide"}, "(transformers refuses.*hidden_size|calls for .*'wide')"),  # in 5, and in 4
        ("qwen2", {"layer_types": ["chunked_attention"] * 2}, "layer_types = 'chunked_attention'"),
        ("mixtral", {"router_jitter_noise": 0.1}, "router_jitter_noise = 0.1"),
        ("mixtral", {"num_experts_per_tok": 1}, "num_experts_per_tok = 1"),
        ("qwen3_moe", {"attention_bias": True}, "attention_bias = True"),
        ("llama", {"transformers_weights": "other.safetensors"}, "transformers_weights = 'other.safetensors'"),
        ("llama", {"tie_word_embeddings": False}, "lacks the tensor lm_head.weight"),
        ("mistral", {"tie_word_embeddings": True}, "lm_head.weight differs from model.embed_tokens.weight"),
        ("llama", {"num_hidden_layers": 1}, "has the tensor model.layers.1"),
        ("llama", {"num_key_value_heads": 2}, r"k_proj.weight has shape \(16, 32\).* \(8, 32\)"),
        ("qwen2", {"model_type": "llama"}, "has the tensor .*k_proj.bias"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused_by_name(bases, tmp_path, family, changes, message):
    folder = shutil.copytree(bases[family], tmp_path / "model")
    hf_models.edit(folder / "config.json", **changes)
    with pytest.raises(ValueError, match=f"mc2: cannot use the model {folder}: .*" + message):
        _ = Checkpoint(folder).places


def test_bad_files_are_named(bases, tmp_path):
    folder = shutil.copytree(bases["llama"], tmp_path / "model")
    tensors = safetensors.torch.load_file(bases["llama"] / SINGLE)

    def refused(message, path=folder):
        with pytest.raises(ValueError, match=message):
            _ = Checkpoint(path).places

    refused("is a file. Name the folder", folder / SINGLE)
    refused("no such folder", tmp_path / "absent")
    (folder / "adapter_config.json").write_text("{}")
    refused("also holds a peft adapter")
    (folder / "adapter_config.json").unlink()
    safetensors.torch.save_file(tensors | {"model.norm.weight": torch.ones(32, dtype=torch.int8)}, folder / SINGLE)
    refused("model.norm.weight is quantized to I8")
    (folder / SINGLE).write_bytes((bases["llama"] / SINGLE).read_bytes()[:-100])
    refused("model.safetensors is missing, cut off")
    (folder / SINGLE).rename(folder / "pytorch_model.bin")
    refused("never unpickles")
    (folder / INDEX).write_text('{"weight_map": {"x": "model-1.safetensors"}}')
    refused("model-1.safetensors is missing")
    for name in "ab":
        safetensors.torch.save_file(tensors, folder / name)
    (folder / INDEX).write_text('{"weight_map": {"x": "a", "y": "b"}}')
    refused("in both a and b")
    (folder / INDEX).write_text('{"weight_map": {"x": "../model.safetensors"}}')
    refused("not in the model's own folder")
    (folder / "config.json").write_text("{")
    refused("config.json is not JSON")


def test_harmless_leftovers_are_accepted(bases, tmp_path, monkeypatch):
    folder = shutil.copytree(bases["llama"], tmp_path / "model")
    tensors = safetensors.torch.load_file(bases["llama"] / SINGLE)
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(2)
    safetensors.torch.save_file(tensors, folder / SINGLE)
    (folder / "config.json").write_text((folder / "config.json").read_text(), "utf-8-sig", newline="\r\n")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert Checkpoint("~/model").places == Checkpoint(bases["llama"]).places


def test_training_settings_are_carried_over(bases, tmp_path):
    folder = shutil.copytree(bases["mixtral"], tmp_path / "model")
    assert Checkpoint(folder).architecture.training["moe_aux_loss_coeff"] == 0
    changes = {"output_router_logits": True, "router_aux_loss_coef": 0.1, "num_experts_per_tok": 3}
    hf_models.edit(folder / "config.json", attention_dropout=0.25, **changes)
    expected = {"attention_dropout": 0.25, "hidden_dropout": 0, "moe_aux_loss_coeff": 0.15}
    assert Checkpoint(folder).architecture.training == pytest.approx(expected)


def test_without_transformers_the_extra_is_named(bases, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ModuleNotFoundError, match=r"needs transformers.*\[hf\]"):
        Checkpoint(bases["llama"])
