"""An error on one rank reaches every rank, whatever its type."""

from unittest import mock

import pytest
import safetensors.torch
import torch.distributed as dist

import mc2
from tests.support import models
from tests.support.adapters import adapted
from tests.support.pool import on_ranks

pytestmark = pytest.mark.megatron


@on_ranks(2)
def test_a_save_that_fails_on_rank_0_fails_on_all(tmp_path):
    models.start()
    model = adapted()
    own, message = (MemoryError, None) if dist.get_rank() == 0 else (RuntimeError, "rank 0 failed with MemoryError")
    with mock.patch.object(safetensors.torch, "save", side_effect=MemoryError), pytest.raises(own, match=message):
        mc2.lora.save(model, tmp_path)
    with mock.patch.object(safetensors.torch, "save", side_effect=OSError), pytest.raises(ValueError, match="mc2"):
        mc2.lora.save(model, tmp_path)  # an error with no message is still an error
    assert not list(tmp_path.iterdir())


@on_ranks(2)
def test_a_lora_rank_that_one_stage_refuses_is_refused_by_all():
    models.start(tp=1, pp=2)
    with pytest.raises(ValueError, match="exceeds the widest layer"):
        mc2.lora.inject(models.build(), rank=10**6, targets="layers.0.*")
