"""--use-flash-attn, with Megatron-LM's arguments played by a namespace. test_pretrain_gpt.py has the real script."""

import argparse
import contextlib
import sys
from unittest import mock

import pytest

from mc2.core.log import logger
from mc2.patches import attention, mindspeed
from tests.support import models
from tests.support.pool import on_ranks

pytestmark = pytest.mark.megatron


@contextlib.contextmanager
def job(**flags):
    """Yields what mc2 says."""
    args, said = argparse.Namespace(seq_length=4096, micro_batch_size=2, **flags), []
    with (
        mock.patch.dict(sys.modules, {"megatron.training.global_vars": argparse.Namespace(_GLOBAL_ARGS=args)}),
        mock.patch.object(logger, "log", lambda level, form, message: said.append(message)),
    ):
        attention.FEATURE.apply()
        try:
            yield said
        finally:
            attention.FEATURE.undo()


def classes_in(model):
    return {type(module).__name__ for name, module in model.named_modules() if name.endswith("core_attention")}


@on_ranks(2)
@pytest.mark.parametrize("family", ["llama", "bert", "t5"])
def test_the_flag_fuses_every_local_spec_and_keeps_its_gradients(family):
    models.start()
    stock = models.build(family)
    with job(use_flash_attn=True) as said:
        fused = models.build(family)
    assert (classes_in(stock), classes_in(fused), said) == ({"DotProductAttention"}, {"FusedAttention"}, [])
    models.assert_agree(*(models.gradients(model, models.tokens()) for model in (fused, stock)))


@on_ranks(1)
def test_without_the_flag_the_cost_is_said_once():
    from mc2.spec import gpt_layer_spec

    models.start()
    with job(use_flash_attn=False) as said:
        models.build(spec=gpt_layer_spec)
        assert not said
        assert classes_in(models.build()) == {"DotProductAttention"}
    (message,) = said
    assert "At 4,096 tokens" in message and "1,073.7 MB" in message and "Add --use-flash-attn" in message


@on_ranks(1)
def test_another_packages_attention_is_left_alone():
    from mc2.layers.attention import MegatronsAttention
    from mc2.spec import get_gpt_layer_spec

    models.start()
    with job(use_flash_attn=True) as said:
        with mock.patch.object(mindspeed, "is_loaded", lambda: True):
            assert (classes_in(models.build()), said) == ({"DotProductAttention"}, [])
        with mock.patch.object(MegatronsAttention, "forward", lambda *args, **kwargs: None):
            assert classes_in(models.build(spec=get_gpt_layer_spec())) == {"DotProductAttention"}
    assert said == [
        "--use-flash-attn leaves the attention as it is, because another package has changed DotProductAttention."
    ]


@pytest.mark.parametrize(
    ("changes", "has_mask"),
    [
        ({}, False),
        ({"reset_attention_mask": True}, True),
        ({"use_flash_attn": False}, True),
        ({"transformer_impl": "transformer_engine"}, True),
    ],
)
def test_the_data_has_a_square_mask_only_where_it_is_needed(changes, has_mask):
    flags = {"use_flash_attn": True, "transformer_impl": "local", "reset_attention_mask": False} | changes
    args = argparse.Namespace(create_attention_mask_in_dataloader=True, **flags)
    assert attention._validate(lambda args: args.create_attention_mask_in_dataloader, args) == has_mask
