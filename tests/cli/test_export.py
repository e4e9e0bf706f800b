"""``mc2 export``. tests/hf/test_adapters.py takes every family and layout through it."""

import os
import shutil
import stat

import pytest
import safetensors.torch
import torch

from mc2.cli import main
from mc2.hf import folders
from tests.support import hf_models, models
from tests.support.commands import ROOT

pytestmark = hf_models.needs_hf
STORED = ROOT / "tests" / "stored"
ADAPTER = STORED / "adapter-v1.safetensors"
LOSS = 4.298131  # what the release that wrote the adapter computed with it


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """The stored Megatron model as a Hugging Face one, converted here without mc2's table."""
    sizes = {"vocab_size": 64, "num_hidden_layers": 1, "intermediate_size": 16, "tie_word_embeddings": False}
    folder = hf_models.write(tmp_path_factory.mktemp("base"), "llama", rms_norm_eps=1e-5, rope_theta=1e4, **sizes)
    ranks = [safetensors.torch.load_file(STORED / f"base-rank{rank}.safetensors") for rank in range(2)]

    def whole(name, dim=None):
        return ranks[0][f"{name}.weight"] if dim is None else torch.cat([x[f"{name}.weight"] for x in ranks], dim)

    q, k, v = whole("decoder.layers.0.self_attention.linear_qkv", 0).view(4, 16, 32).split([8, 4, 4], 1)
    gate, up = whole("decoder.layers.0.mlp.linear_fc1", 0).view(2, 2, 8, 32).unbind(1)
    fused = {
        "self_attn.q_proj": q,
        "self_attn.k_proj": k,
        "self_attn.v_proj": v,
        "mlp.gate_proj": gate,
        "mlp.up_proj": up,
    }
    layer = {name: tensor.flatten(0, 1) for name, tensor in fused.items()} | {
        "self_attn.o_proj": whole("decoder.layers.0.self_attention.linear_proj", 1),
        "mlp.down_proj": whole("decoder.layers.0.mlp.linear_fc2", 1),
        "input_layernorm": whole("decoder.layers.0.input_layernorm"),
        "post_attention_layernorm": whole("decoder.layers.0.pre_mlp_layernorm"),
    }
    tensors = {f"model.layers.0.{name}.weight": tensor for name, tensor in layer.items()} | {
        "model.embed_tokens.weight": whole("embedding.word_embeddings", 0),
        "model.norm.weight": whole("decoder.final_layernorm"),
        "lm_head.weight": whole("output_layer", 0),
    }
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def export(base, to, *options, adapter=ADAPTER):
    return main(["export", str(adapter), "--base", str(base), "--to", str(to), *options])


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_a_version_1_adapter_gives_its_loss_in_peft_and_merged(base, tmp_path, capsys):
    before = contents(base)
    assert export(base, tmp_path / "peft") == export(base, tmp_path / "merged", "--merge") == 0
    assert "merging: 100%" in capsys.readouterr().err
    for model in (hf_models.theirs(base, tmp_path / "peft"), hf_models.theirs(tmp_path / "merged")):
        assert model(models.tokens(), labels=models.tokens()).loss.item() == pytest.approx(LOSS, abs=2e-5)
    assert contents(base) == before
    merged = contents(tmp_path / "merged")
    assert {name for name in merged if merged[name] != before.get(name)} == {"model.safetensors", folders.MARKER}
    assert before.keys() <= merged.keys()
    (tmp_path / "plain").touch()
    assert len({file.stat().st_mode for file in [tmp_path / "plain", *tmp_path.glob("*/*")]}) == 1


def test_only_an_earlier_export_is_overwritten(base, tmp_path, capsys):
    def refused(to, message, *options, **sources):
        before = contents(to) if to.is_dir() else to.read_bytes()
        assert export(sources.get("base", base), to, *options, adapter=sources.get("adapter", ADAPTER)) == 1
        assert message in capsys.readouterr().err
        assert (contents(to) if to.is_dir() else to.read_bytes()) == before

    (ours := tmp_path / "ours").mkdir()
    assert export(base, ours) == 0
    (ours / "README.md").write_text("mine")
    (ours / "adapter_model.safetensors").chmod(0o600)
    assert export(base, ours) == 0
    assert (ours / "README.md").read_text() == "mine"
    assert stat.S_IMODE((ours / "adapter_model.safetensors").stat().st_mode) == 0o600

    refused(base, "is not empty", "--merge")
    refused(ours / "README.md", "is not a folder")
    refused(ours, "is no merged model that mc2 wrote", "--merge")
    refused(ours, "is also read from", adapter=ours)
    (ours / folders.MARKER).unlink()  # now it is any peft folder
    refused(ours, "is no peft adapter that mc2 wrote")

    merged = tmp_path / "merged"
    assert export(base, merged, "--merge") == 0
    refused(merged, "is also read from", "--merge", base=merged)
    licensed = shutil.copytree(base, tmp_path / "licensed")
    for folder in (licensed, merged):
        (folder / "LICENSE").write_text(folder.name)
    refused(merged, "did not write", "--merge", base=licensed)


def test_an_export_that_is_cut_short_leaves_the_last_one_whole(base, tmp_path, monkeypatch):
    assert export(base, tmp_path, "--merge") == 0
    before = contents(tmp_path)
    for error, status in ((KeyboardInterrupt(), 130), (safetensors.SafetensorError("No space left on device"), 1)):

        def half_written(tensors, file, metadata, error=error):
            file.write_bytes(b"half")
            raise error

        monkeypatch.setattr(safetensors.torch, "save_file", half_written)
        assert export(base, tmp_path, "--merge") == status
        assert contents(tmp_path) == before


def test_the_wrong_base_or_adapter_is_refused(base, tmp_path, capsys):
    sizes = {"vocab_size": 64, "num_hidden_layers": 1, "intermediate_size": 16}
    unrelated, wider = (hf_models.write(tmp_path / name, "llama", **x) for name, x in (("a", sizes), ("b", {})))
    assert export(base, tmp_path / "merged", "--merge") == 0
    os.mkdir(empty := tmp_path / "empty")
    for model, adapter, message in (
        (unrelated, ADAPTER, "or pass --no-check-base"),
        (wider, ADAPTER, "linear_fc1.lora_B as (32, 3)"),
        (tmp_path / "merged", ADAPTER, "would count twice"),
        (base, empty, "there is no adapter at"),
        (base, base / "model.safetensors", "not from mc2.lora.save"),
    ):
        assert export(model, tmp_path / "out", adapter=adapter) == 1
        assert message in capsys.readouterr().err
        assert not (tmp_path / "out").exists()
    assert export(unrelated, tmp_path / "out", "--no-check-base") == 0
