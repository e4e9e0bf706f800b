"""Training against peft, on a small random model and on the pretrained one that MC2_TEST_MODEL names."""

import re

import pytest
import safetensors.torch
import torch
import torch.distributed as dist

import mc2
from tests.support import hf_models, models
from tests.support.pool import device, run_on

pytestmark = [hf_models.needs_hf, pytest.mark.megatron]
STEPS, LR = 3, 0.05


def step(model, rows):
    """Plain SGD, which has no state to lose."""
    model.zero_grad()
    (loss := model(rows[:, :-1], None, None, labels=rows[:, 1:]).mean()).backward()
    for parameter in filter(lambda parameter: parameter.requires_grad, model.parameters()):
        if parameter.sequence_parallel:
            dist.all_reduce(parameter.grad)
        parameter.data -= LR * parameter.grad
    return loss.item()


def interrupted_and_resumed(base, folder, rows):
    """Each step starts from the last one's peft folder, in another layout. An unbroken run must end alike."""
    mc2.enable()
    rows, losses = torch.tensor(rows, device=device()), []
    models.start()
    unbroken = mc2.lora.inject(mc2.hf.load(base, params_dtype=torch.float32), rank=4, alpha=8)
    mc2.hf.save_adapter(unbroken, folder / "0")
    for _ in range(STEPS):
        step(unbroken, rows)
    expected = hf_models.our_logits(unbroken, rows[:, :-1])
    del unbroken
    for i in range(STEPS):
        models.start(tp=1 if i % 2 else None)
        model = mc2.hf.load_adapter(mc2.hf.load(base, params_dtype=torch.float32), folder / str(i))
        losses.append(step(model, rows))
        mc2.hf.save_adapter(model, folder / str(i + 1))
    logits = hf_models.our_logits(model, rows[:, :-1])
    assert models.relative_error(logits, expected) < 1e-4
    return (losses, logits.numpy()) if dist.get_rank() == 0 else None


def summed_over_copies(gradients):
    """Megatron's fused layer has one A where peft's have one each."""

    fused = {key: re.sub(r"([qkv]|gate|up)_proj.lora_A", "A", key) for key in gradients}
    return {key: sum(gradients[other] for other in fused if fused[other] == fused[key]) for key in fused}


@pytest.mark.parametrize(
    ("world", "name"), [(2, None), pytest.param(3, hf_models.PRETRAINED, marks=hf_models.pretrained)]
)
def test_losses_gradients_and_logits_are_pefts_through_interruption_and_resumption(world, name, bases, tmp_path):
    base, rows = name or bases["llama"], hf_models.tokens(length=19)
    if name:
        from transformers import AutoTokenizer

        rows = torch.tensor([AutoTokenizer.from_pretrained(name)(__doc__).input_ids[:19]])
    losses, logits = run_on(world, interrupted_and_resumed, base=base, folder=tmp_path, rows=rows.tolist())[0]
    files = [safetensors.torch.load_file(tmp_path / f"{i}/adapter_model.safetensors") for i in range(STEPS + 1)]
    for i, ours in enumerate(losses):
        theirs = hf_models.theirs(base, tmp_path / str(i))
        factors = {
            key.replace(".default", ""): p.requires_grad_() for key, p in theirs.named_parameters() if "lora_" in key
        }
        (loss := theirs(rows, labels=rows).loss).backward()
        assert ours == pytest.approx(loss.item(), abs=1e-4)
        expected = summed_over_copies({key: factor.grad for key, factor in factors.items()})
        assert expected.keys() == files[i].keys()
        for key, old in files[i].items():
            rounding = torch.finfo().eps * old.norm()  # of the factor itself, beside which an update can be tiny
            update = LR * expected[key]
            assert (old - files[i + 1][key] - update).norm() <= 1e-3 * update.norm() + rounding, key
    with torch.no_grad():
        expected = hf_models.theirs(base, tmp_path / str(STEPS))(rows[:, :-1]).logits
    torch.testing.assert_close(torch.from_numpy(logits)[..., : expected.shape[-1]], expected, atol=1e-4, rtol=0)
