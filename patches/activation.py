"""Acting on mc2's flags in a process whose script does not know them: under ``mc2 run``, or in a worker."""

import argparse
import os
import shlex
import sys
from typing import NoReturn

from mc2.core import state
from mc2.core.arguments import FLAGS_VARIABLE, add_arguments, settings_from
from mc2.core.errors import Mc2ValueError
from mc2.core.log import warn_once

from . import attention, device, mindspeed, switch
from .finetune import flags


def activate() -> None:
    """Do what ``mc2 run`` does, with the flags in the environment variable ``MC2_FLAGS``.

    It imports neither Megatron nor MindSpeed, and waits for the process to do so. It may be called more than once.
    """
    if FLAGS_VARIABLE not in os.environ:
        warn_once(f"nothing is fused, because activate() found no {FLAGS_VARIABLE}. Set it to --use-mc2.")
        return
    args = inherited_flags()
    configure(args, sys.argv)
    device.adapt_worker()
    start(args)


def activate_unless_started() -> None:
    """The child may be ``mc2 run`` itself, or have changed settings since its own ``activate()``."""
    if not state.activated:
        activate()


def inherited_flags() -> argparse.Namespace:
    parser = add_arguments(_RaisingParser(add_help=False, allow_abbrev=False))
    return parser.parse_args(shlex.split(os.environ.get(FLAGS_VARIABLE, "")))


def configure(args: argparse.Namespace, script_argv: list[str]) -> None:
    """Take the settings, or raise before anything is patched."""
    flags.take_settings(settings_from(args), args.use_mc2)
    if args.use_mc2:
        mindspeed.refuse_flags(script_argv)
    state.activated = True


def start(args: argparse.Namespace) -> None:
    flags.apply_if_asked()
    attention.FEATURE.apply()
    if args.use_mc2:
        mindspeed.after_megatron_and_adaptor(switch.enable)


class _RaisingParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Mc2ValueError(f"in {FLAGS_VARIABLE}, {message}")
