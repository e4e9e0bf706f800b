"""``mc2 run``: an unmodified script, in this process, with mc2's flags taken out of its arguments."""

import argparse
import os
import runpy
import shlex
import sys

import mc2
from mc2.cli import startup
from mc2.core.arguments import FLAGS_VARIABLE, flags_from
from mc2.core.log import global_rank, logger
from mc2.patches import activation, device


def main(argv: list[str]) -> int:
    parser = _parser()
    # The script never sees our flags. So its parser need not know them, and MindSpeed-LLM, which reads
    # --use-mc2 as a switch for its own fusion, leaves that off.
    args, rest = parser.parse_known_args(argv)
    if rest[:1] in (["-h"], ["--help"]):
        parser.print_help()
        return 0
    as_module = rest[:1] == ["-m"]
    _check(parser, script_argv := rest[as_module:], as_module)
    try:
        args = args if flags_from(args) else activation.inherited_flags()
        activation.configure(args, script_argv)
    except (ValueError, RuntimeError) as error:
        parser.exit(2, f"{error}\n")

    sys.argv = script_argv
    _pass_on(args)
    device.adapt_script()
    activation.start(args)
    children_before = os.times().children_user
    if as_module:
        sys.path[0] = os.getcwd()
        runpy.run_module(script_argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = os.path.dirname(os.path.realpath(script_argv[0]))
        runpy.run_path(script_argv[0], run_name="__main__")
    is_launcher = os.times().children_user > children_before
    if args.use_mc2 and "megatron.core" not in sys.modules and not is_launcher and global_rank() == 0:
        logger.warning("no layer was fused, because %s never imported megatron.core.", script_argv[0])
    return 0


def _pass_on(args: argparse.Namespace) -> None:
    """To the interpreters that the script starts, and to theirs."""
    ours = os.path.dirname(os.path.abspath(startup.__file__))
    os.environ[FLAGS_VARIABLE] = shlex.join(flags_from(args))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (ours, os.environ.get("PYTHONPATH"))))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mc2 run",
        usage="[torchrun ... -m] mc2 run (SCRIPT | -m MODULE) [its arguments] [--use-mc2] [--mc2-* ...]",
        description="Run a Megatron script as Python would. With no accelerator, Megatron is patched to run on CPU.",
        add_help=False,
        allow_abbrev=False,
    )
    return mc2.add_arguments(parser)


def _check(parser: argparse.ArgumentParser, script_argv: list[str], as_module: bool) -> None:
    if not script_argv:
        parser.error("name the script to run, as in: mc2 run pretrain_gpt.py --use-mc2")
    if not as_module and not os.path.exists(script_argv[0]):
        parser.error(f"there is no script {script_argv[0]!r}. Its path comes first, before its own arguments.")
