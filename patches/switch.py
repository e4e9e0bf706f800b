"""Turning the fusion on and off."""

import argparse
from contextlib import ExitStack
from typing import Any

from mc2.core import arguments, state
from mc2.core.arguments import settings_from
from mc2.core.config import set_overlap, turbo_config
from mc2.core.log import global_rank, logger, warn_once
from mc2.layers import fp8_rules
from mc2.layers.hosts import megatron_rules

from . import attention, mindspeed, table
from .finetune import flags
from .fusion import linears
from .monitor import comparing, steps


def enable(**settings: Any) -> None:
    """Update ``turbo_config`` and fuse Megatron's column and row linears, in models built before or after.

    Call it on every rank. With MindSpeed, import its adaptor first.
    """
    settings = flags.checked_settings(settings, use_mc2=True)  # a bad one fails before anything is patched
    layers = linears.import_layers()
    mindspeed.refuse_conflicts(layers)
    if not state.enabled:
        megatron_rules.require_known_internals(layers)
    with turbo_config.override(**settings), ExitStack() as on_error:
        if not state.enabled:
            state.enabled = True
            set_overlap(True)
            on_error.callback(disable)
            steps.watch.begin()
            comparing.watch.begin()
        for feature in (*table.ON_ENABLE_FOR_GOOD, *table.UNTIL_DISABLE):
            feature.apply()
        on_error.pop_all()
    turbo_config.update(**settings)
    flags.apply_if_asked()


def disable() -> None:
    """Restore Megatron's own code. The settings stay as they are."""
    if state.enabled:
        state.enabled = False
        steps.watch.end()
        comparing.watch.end()
        set_overlap(True)  # a quantized layer still overlaps its transfers
        for feature in reversed(table.UNTIL_DISABLE):
            feature.undo()


def add_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Add ``--use-mc2`` and the ``--mc2-*`` flags. It can serve as Megatron's ``extra_args_provider``."""
    arguments.add_arguments(parser)
    return flags.follow_parser(parser) if isinstance(parser, argparse.ArgumentParser) else parser


def initialize_cfg_from_args(args: argparse.Namespace) -> None:
    """Take the settings from parsed arguments (see ``add_arguments``), and ``enable()`` if they have ``--use-mc2``."""
    mindspeed.refuse_alias(args)
    attention.FEATURE.apply()
    in_fp8 = settings_from(args).get("precision") == "fp8"
    if not getattr(args, "use_mc2", False):
        flags.take_settings(settings_from(args), use_mc2=False)
        flags.apply_if_asked()
        return
    mindspeed.refuse_options(args)
    if in_fp8:
        fp8_rules.refuse_megatrons_fp8(args)
    enable(**settings_from(args))
    if global_rank() == 0:
        if getattr(args, "tensor_model_parallel_size", None) == 1:
            if getattr(args, "expert_model_parallel_size", 1) == 1 and not in_fp8:
                logger.warning("--use-mc2 will fuse nothing. %s", steps.NOTHING_TO_HIDE)
        elif not getattr(args, "sequence_parallel", True):
            warn_once(steps.WITHOUT_SEQUENCE_PARALLEL)
