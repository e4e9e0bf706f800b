"""``mc2 run``: an unmodified script, in this process, with mc2's flags taken out of its arguments."""

import argparse
import os
import runpy
import sys

import mc2
from mc2.core.arguments import settings_from
from mc2.core.log import global_rank, logger
from mc2.patches import device, lora_job, mindspeed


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
    settings = settings_from(args)
    try:
        mc2.turbo_config.update(**settings)
    except ValueError as error:
        parser.exit(2, f"{error}\n")
    if "lora_rank" not in settings and any(name.startswith("lora_") for name in settings):
        parser.error("the --mc2-lora-* flags do nothing without --mc2-lora-rank. Add it, or drop them.")
    if args.use_mc2:
        try:
            mindspeed.refuse_flags(script_argv)
        except RuntimeError as error:
            parser.exit(2, f"{error}\n")
    elif settings and global_rank() == 0:
        logger.warning("nothing is fused, because the --mc2-* flags came without --use-mc2. Add --use-mc2.")

    sys.argv = script_argv
    device.adapt_script()
    lora_job.apply_if_asked()
    if args.use_mc2:
        mindspeed.after_megatron_and_adaptor(mc2.enable)
    if as_module:
        sys.path[0] = os.getcwd()
        runpy.run_module(script_argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = os.path.dirname(os.path.realpath(script_argv[0]))
        runpy.run_path(script_argv[0], run_name="__main__")
    if args.use_mc2 and "megatron.core" not in sys.modules and global_rank() == 0:
        logger.warning("no layer was fused, because %s never imported megatron.core.", script_argv[0])
    return 0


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
