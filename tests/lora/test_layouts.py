"""Adapters train alike in every parallel layout, under Megatron's own DDP and optimizers."""

from unittest import mock

import pytest
import safetensors.torch
import torch.distributed as dist

import mc2
from mc2.core.log import logger
from mc2.lora.injection import adapters_of
from tests.support import models
from tests.support.adapters import adapted, assert_same_parameters, same_base_everywhere, snapshot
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


@on_ranks(2)
def test_a_pipeline_stage_may_have_no_adapter(tmp_path):
    targets = "layers.0.mlp.*"
    expected = trained((1, 1), tmp_path, "llama", targets)
    with mock.patch.object(logger, "warning") as warning:
        assert_agree(trained((1, 2), tmp_path, "llama", targets), expected, 2e-5)
    assert ("on every pipeline stage" in str(warning.call_args)) == (dist.get_rank() == 0)

    mc2.lora.save(adapted("llama", targets), tmp_path)
    model = mc2.lora.load(same_base_everywhere(models.build("llama")), tmp_path)
    assert_same_parameters(mc2.lora.load(model, tmp_path), snapshot(adapted("llama", targets)))
    assert not adapters_of(mc2.lora.merge(model))
    with pytest.raises(ValueError, match=r"matches 'layers.2.\*'. The candidates.*output_layer"):
        mc2.lora.inject(model, targets=["layers.1.*", "layers.2.*"])
