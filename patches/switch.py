"""Turning the fusion on and off."""

import argparse
from contextlib import ExitStack
from typing import Any

from mc2.core import arguments, patch_state
from mc2.core.arguments import settings_from
from mc2.core.config import turbo_config
from mc2.core.log import global_rank, logger, warn_once
from mc2.layers import fp8_rules

from . import accumulation, checkpoints, embedding, foreign_layers, fp8, fused_loss, job, linears, mindspeed, moe
from .watcher import NOTHING_TO_HIDE, WITHOUT_SEQUENCE_PARALLEL, Watcher


def enable(**settings: Any) -> None:
    """Update ``turbo_config`` and fuse Megatron's column and row linears, in models built before or after.

    Call it on every rank. With MindSpeed, import its adaptor first.
    """
    settings = job.checked_settings(settings, use_mc2=True)  # a bad one fails before anything is patched
    layers = linears.import_layers()
    mindspeed.refuse_conflicts(layers)
    if patch_state.undo is None:
        with ExitStack() as stack:
            linears.apply(stack, layers)
            accumulation.apply(stack, layers)
            embedding.apply(stack, layers)
            foreign_layers.apply(stack, layers)
            fused_loss.apply(stack)
            fp8.apply(stack)
            moe.apply(stack)
            checkpoints.apply(stack)
            stack.callback(Watcher().close)
            patch_state.undo = stack.pop_all()
    turbo_config.update(**settings)
    job.apply_if_asked()


def disable() -> None:
    """Restore Megatron's own code. The settings stay as they are."""
    stack, patch_state.undo = patch_state.undo, None
    if stack is not None:
        stack.close()


def add_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Add ``--use-mc2`` and the ``--mc2-*`` flags. It can serve as Megatron's ``extra_args_provider``."""
    arguments.add_arguments(parser)
    return job.follow_parser(parser) if isinstance(parser, argparse.ArgumentParser) else parser


def initialize_cfg_from_args(args: argparse.Namespace) -> None:
    """Take the settings from parsed arguments (see ``add_arguments``), and ``enable()`` if they have ``--use-mc2``."""
    mindspeed.refuse_alias(args)
    in_fp8 = settings_from(args).get("precision") == "fp8"
    if not getattr(args, "use_mc2", False):
        job.take_settings(settings_from(args), use_mc2=False)
        job.apply_if_asked()
        return
    mindspeed.refuse_options(args)
    if in_fp8:
        fp8_rules.refuse_megatrons_fp8(args)
    enable(**settings_from(args))
    if global_rank() == 0:
        if getattr(args, "tensor_model_parallel_size", None) == 1:
            if getattr(args, "expert_model_parallel_size", 1) == 1 and not in_fp8:
                logger.warning("--use-mc2 will fuse nothing. %s", NOTHING_TO_HIDE)
        elif not getattr(args, "sequence_parallel", True):
            warn_once(WITHOUT_SEQUENCE_PARALLEL)
