"""The GPT-2 examples against transformers and peft.

They use a small random GPT-2, and also the pretrained one that MC2_TEST_MODEL names, as it does in CI.
"""

import importlib.util
import os
import re

import pytest
import torch

import mc2
from mc2.lora.adapter import split_dims
from mc2.lora.injection import adapters_of
from tests.support import models
from tests.support.commands import MC2, ROOT, run_as_ranks, succeeded
from tests.support.pool import on_ranks

PRETRAINED = os.environ.get("MC2_TEST_MODEL")
pretrained = pytest.mark.skipif(not PRETRAINED, reason="set MC2_TEST_MODEL=distilbert/distilgpt2")
pytestmark = pytest.mark.skipif(not importlib.util.find_spec("peft"), reason='pip install -e ".[examples]"')


@on_ranks(2, cpu_only=True)
@pytest.mark.parametrize("name", [None, pytest.param(PRETRAINED, marks=pretrained)])
def test_three_steps_have_pefts_losses_and_gradients(name):
    import peft
    from transformers import GPT2Config, GPT2LMHeadModel

    from examples import gpt2

    models.start()
    mc2.enable()
    torch.manual_seed(0)
    small = GPT2Config(vocab_size=70, n_embd=32, n_layer=2, n_head=4, initializer_range=0.2)
    source = (GPT2LMHeadModel.from_pretrained(name) if name else GPT2LMHeadModel(small)).eval()
    dtype = torch.float64 if name else torch.float32  # in fp32, rounding alone moves the real model's gradients by 2e-4
    ours = mc2.lora.inject(gpt2.to_megatron(source).to(dtype), rank=4, alpha=8)
    config = peft.LoraConfig(r=4, lora_alpha=8, target_modules=list(gpt2.LINEARS), fan_in_fan_out=True)
    torch.manual_seed(0)
    theirs = peft.get_peft_model(source, config).to(dtype).eval()
    their_names = {new: old for old, new in gpt2.LINEARS.items()}

    def in_our_layout(pick):
        for linear, _ in adapters_of(ours):
            _, _, layer, kind = linear.name.split(".", 3)
            for factor, dim in split_dims(linear.is_column).items():
                tensor = pick(
                    source.get_parameter(f"transformer.h.{layer}.{their_names[kind]}.{factor}.default.weight")
                )
                if kind.endswith("qkv") and factor == "lora_B":
                    tensor = gpt2.by_head(tensor, source.config.n_head)
                yield f"{linear.name}.{factor}", tensor if dim is None else gpt2.shard(tensor, dim)

    with torch.no_grad():
        for key, tensor in in_our_layout(lambda parameter: parameter.normal_(std=0.02)):
            ours.get_parameter(key).copy_(tensor)
    optimizers = [
        torch.optim.SGD([p for p in side.parameters() if p.requires_grad], lr=0.05) for side in (ours, theirs)
    ]
    for step in range(3):
        rows = models.tokens(step)
        theirs.zero_grad()
        loss = torch.nn.functional.cross_entropy(theirs(rows[:, :-1]).logits.flatten(0, 1), rows[:, 1:].flatten())
        loss.backward()
        ours.family = "gpt"
        found = models.gradients(ours, rows)
        assert abs(found.pop("loss") - loss) <= 1e-4
        models.assert_agree(found, dict(in_our_layout(lambda parameter: parameter.grad)))
        for optimizer in optimizers:
            optimizer.step()


@pretrained
def test_quantized_perplexity_stays_near_fp32s():
    command = [*MC2, "run", ROOT / "examples" / "quantize_gpt2.py", "--model", PRETRAINED, "--use-mc2"]
    found = dict(re.findall(r"(\w+): perplexity (\S+)", succeeded(run_as_ranks(2, command)[0]).stdout))
    assert 0 < abs(float(found["int8"]) / float(found["fp32"]) - 1) <= 0.01
    assert 0 < abs(float(found["fp8"]) / float(found["fp32"]) - 1) <= 0.02


@pretrained
def test_the_example_lowers_held_out_loss_and_saves_the_adapter(tmp_path):
    text = tmp_path / "my notes.txt"
    text.write_text(
        "".join(f"Rank {i} sends its shard to rank {i + 1}.\n" for i in range(60)), "utf-8-sig", newline="\r\n"
    )
    options = [
        "--model",
        PRETRAINED,
        "--text",
        text,
        "--steps",
        "4",
        "--seq-length",
        "32",
        "--output",
        tmp_path / "out",
    ]
    result = run_as_ranks(2, [*MC2, "run", ROOT / "examples" / "finetune_lora.py", *options, "--use-mc2"])[0]
    before, after = re.search(r"held-out loss: (\S+) before, (\S+) after", succeeded(result).stdout).groups()
    assert float(after) < float(before)
    assert (tmp_path / "out" / "adapter.safetensors").is_file()
