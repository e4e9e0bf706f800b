"""Every way of turning mc2 on judges the settings alike."""

import argparse
import shlex
from unittest import mock

import pytest

import mc2
from mc2.core import state
from mc2.core.arguments import settings_from
from mc2.core.config import current_settings
from mc2.core.log import logger, say_once
from mc2.patches import activation
from tests.support.pool import on_ranks


def parsed(flags):
    return mc2.add_arguments(argparse.ArgumentParser()).parse_args(shlex.split(flags))


def by_environment(flags):
    with mock.patch.dict("os.environ", MC2_FLAGS=flags):
        activation.configure(activation.inherited_flags(), [])


WAYS = {
    "mc2 run": lambda flags: activation.configure(parsed(flags), []),
    "activate": by_environment,
    "initialize_cfg_from_args": lambda flags: mc2.initialize_cfg_from_args(parsed(flags)),
    "enable": lambda flags: mc2.enable(**settings_from(parsed(flags))),
}
NEED_ANOTHER = {
    "--mc2-lora-alpha 8 --mc2-lora-save x": "--mc2-lora-rank",
    "--mc2-lora-save x": "--mc2-lora-rank",
    "--mc2-lora-dropout 0.1": "--mc2-lora-rank",
    "--mc2-lora-targets linear_qkv": "--mc2-lora-rank",
    "--mc2-lora-checkpoints adapters": "--mc2-lora-rank",
    "--mc2-quantize int8": "--mc2-lora-rank",
    "--mc2-profile-steps 5": "--mc2-profile,",
}


def said_by(way, flags):
    say_once.cache_clear()
    with mock.patch.object(logger, "handle") as handle, mc2.turbo_config.override():
        WAYS[way](flags)
    mc2.disable()
    return "\n".join(call.args[0].getMessage() for call in handle.call_args_list)


@on_ranks(1)
@pytest.mark.parametrize("way", WAYS)
def test_a_setting_that_would_do_nothing_is_refused_and_changes_nothing(way):
    before = current_settings()
    for flags, missing in NEED_ANOTHER.items():
        for switch in ("--use-mc2", ""):
            with pytest.raises(ValueError, match=f"{flags.split()[0]} does nothing alone. Add {missing}"):
                WAYS[way](f"{switch} --mc2-chunks 2 {flags}")
            assert current_settings() == before and not state.enabled


@on_ranks(1)
@pytest.mark.parametrize("way", [way for way in WAYS if way != "enable"])
def test_without_the_switch_fp8_is_refused_and_the_idle_flags_are_named(way):
    with pytest.raises(ValueError, match="Add --use-mc2"):
        WAYS[way]("--mc2-precision fp8")
    assert "so --mc2-fused-loss, --mc2-check will do nothing" in said_by(way, "--mc2-check 1 --mc2-fused-loss")
    assert said_by(way, "") == ""


@on_ranks(1)
@pytest.mark.parametrize("way", WAYS)
def test_a_setting_that_another_overrules_is_named(way, tmp_path):
    for flags, warning in {
        f"--mc2-tune {tmp_path}/plans --mc2-chunks 2": "--mc2-tune does nothing beside --mc2-chunks 2. Drop one.",
        "--mc2-backend reference --mc2-chunks 2": "--mc2-chunks does nothing beside --mc2-backend reference. Drop one.",
        "--mc2-schedule serial --mc2-chunks 2": "--mc2-chunks does nothing beside --mc2-schedule serial. Drop one.",
        "--mc2-backend pipelined --mc2-schedule direct --mc2-chunks 2": "",
    }.items():
        assert said_by(way, f"--use-mc2 {flags}") == warning
