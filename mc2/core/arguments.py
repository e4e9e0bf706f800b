"""The command-line flags, derived from the settings."""

import argparse
import dataclasses
from collections.abc import Callable
from typing import Any

from mc2.core.config import SWITCH, Kind, Settings

USE_FLAG = "--use-mc2"


def flag_of(setting: str) -> str:
    return "--mc2-" + setting.replace("_", "-")


def add_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Add ``--use-mc2`` and the ``--mc2-*`` flags. It can serve as Megatron's ``extra_args_provider``."""
    # MindSpeed-LLM declares --use-mc2 as well, before or after this call.
    for container in (parser, *parser._action_groups):
        container.conflict_handler = "resolve"
    if USE_FLAG not in parser._option_string_actions:
        parser.add_argument(
            USE_FLAG, action="store_true", help="Hide tensor-parallel communication behind the linears' matmuls."
        )
    add_setting_flags(parser)
    return parser


def add_setting_flags(parser: argparse.ArgumentParser, names: tuple[str, ...] | None = None) -> None:
    """Add a flag for each named setting, or for all. An absent flag gives None, which leaves its setting alone."""
    group = parser.add_argument_group("mc2 settings")
    for field in dataclasses.fields(Settings):
        if names is not None and field.name not in names:
            continue
        kind, meaning = field.metadata["kind"], field.metadata["meaning"]
        if field.default is not None:
            meaning += f" Default: {field.default}."
        if kind is SWITCH:
            group.add_argument(flag_of(field.name), action=argparse.BooleanOptionalAction, help=meaning)
        else:
            group.add_argument(flag_of(field.name), type=converter(kind), metavar=kind.metavar, help=meaning)


def settings_from(args: argparse.Namespace) -> dict[str, Any]:
    """The settings whose flags were given."""
    given = {field.name: getattr(args, "mc2_" + field.name, None) for field in dataclasses.fields(Settings)}
    return {name: value for name, value in given.items() if value is not None}


def converter(kind: Kind) -> Callable[[str], Any]:
    def convert(text: str) -> Any:
        try:
            if kind.accepts(value := kind.parse(text)):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"must be {kind.expects}, not {text!r}")

    return convert
