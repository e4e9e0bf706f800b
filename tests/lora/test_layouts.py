"""Adapters train alike in every parallel layout, under Megatron's own DDP and optimizers."""

import pytest
import safetensors.torch

import mc2
from tests.support import models
from tests.support.adapters import adapted
from tests.support.models import Trainer, assert_agree
from tests.support.pool import on_ranks

pytestmark = pytest.mark.megatron


def trained(layout, path, family, targets=None, **trainer):
    """Each step's gradient norm, and the whole factors after two steps in which every replica sees the same tokens."""
    models.start(*layout)
    model = adapted(family, targets)
    trainer = Trainer(model, lr=0.1, same_tokens=True, **trainer)
    norms = {f"norm {seed}": trainer.step(seed)["norm"].reshape(()) for seed in range(2)}
    mc2.lora.save(model, path)
    return norms | safetensors.torch.load_file(path / "adapter.safetensors")


@on_ranks(2)
@pytest.mark.parametrize("distributed_optimizer", [False, True])
def test_experts_adapters_train_alike_whatever_groups_the_experts_have(distributed_optimizer, tmp_path):
    from megatron.core import __version__

    expected = trained((1, 1, 1), tmp_path, "moe")
    for tp, ep, etp in [(2, 2, 1), (2, 1, 1), (1, 1, 2), (1, 2, 1)]:
        if (tp, ep) == (2, 1) and __version__.startswith("0.12"):
            continue  # its experts scatter over the dense layers' group there, and fail with no adapter too
        found = trained((tp, 1, ep, etp), tmp_path, "moe", distributed_optimizer=distributed_optimizer)
        assert_agree(found, expected, 2e-5)
