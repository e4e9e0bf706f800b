"""``mc2 verify``: run Megatron's linears and a small GPT stock and fused, on each path, and compare the two."""

import argparse
import gc
import importlib
import platform
import sys
import textwrap
from collections.abc import Iterator
from importlib import metadata
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import mc2
from mc2.backends import scaled
from mc2.backends.ascend.limits import LEAST_K
from mc2.bench import gpt
from mc2.cli import ranks
from mc2.core import devices
from mc2.core.arguments import add_setting_flags, settings_from
from mc2.core.errors import Mc2ValueError
from mc2.core.files import user_path
from mc2.core.log import logger
from mc2.core.patching import MISSING
from mc2.patches import table
from mc2.verify.checks import BATCH, CHECKS, FP8, HEAD_SIZE, INT8, Check, Setup
from mc2.verify.verdicts import FAILED, FELL_BACK, TOLERANCE, judge

_WIDTH, _PATH_COLUMN = 110, 60


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="mc2 verify", description=__doc__.partition(": ")[2], allow_abbrev=False)
    ranks.add_arguments(parser)
    count: dict[str, Any] = {"type": ranks.positive, "metavar": "N"}
    parser.add_argument("--tp", **count, help="tensor-parallel size (default: all ranks, or 8 if there are more)")
    parser.add_argument(
        "--dtype", choices=("float32", "float16", "bfloat16"), help="default: bfloat16 on accelerators, float32 on CPU"
    )
    parser.add_argument(
        "--hidden", **count, help="default: 256 a rank on accelerators, the operators' least; 64 on CPU"
    )
    parser.add_argument("--seq-length", **count, help="default: 64 a rank")
    parser.add_argument("--steps", **count, default=6, help="optimizer steps (default: 6)")
    parser.add_argument("--text", type=user_path, metavar="FILE", help="default: Python's language reference")
    parser.add_argument(
        "--no-mindspeed", dest="mindspeed", action="store_false", help="on an NPU, do not load MindSpeed's adaptor"
    )
    parser.add_argument("--patches", action="store_true", help="only list what mc2 changes in other packages, and why")
    add_setting_flags(parser, ("backend", "schedule", "chunks", "all_gather_recomputation", "check", "tune"))
    args = parser.parse_args(argv)
    if args.patches:
        if others := set(argv) - {"--patches", "--no-mindspeed"}:
            parser.error(f"--patches runs no check, so {min(others)} would do nothing. Drop one.")
        return _list_patches(args)
    if args.text and not args.text.is_file():
        parser.error(f"there is no file {str(args.text)!r}. Name a text file, or drop --text.")
    return ranks.launch(["verify", *argv], args, lambda device: _verify(args, device))


def _list_patches(args: argparse.Namespace) -> int:
    """With each one's state in a job that has ``--use-mc2``, and has built a GPT."""
    ranks.prepare_megatron(devices.accelerators()[0], args)
    mc2.enable()
    importlib.import_module("megatron.core.models.gpt")
    print(table.listing())
    return int(any(MISSING in feature.states.values() for feature in table.FEATURES))


def _verify(args: argparse.Namespace, device: torch.device) -> int:
    _fill_in_sizes(args, device)
    setup = Setup(device, getattr(torch, args.dtype), args.hidden, args.seq_length, args.steps, _read_text(args))
    gpt.start_megatron(args.tp, args.timeout)
    mc2.turbo_config.update(**(settings := settings_from(args)))
    logger.disabled = True  # every enable() would log its report
    gc.freeze()  # or every collection would walk all of torch
    _say(
        f"mc2 verify: {dist.get_world_size()} {device.type.upper()} ranks ({devices.hardware_name(device)}), "
        f"TP={args.tp}, {args.dtype}, hidden {args.hidden}, {args.seq_length}x{BATCH} tokens"
        + "".join(f", {name}={value}" for name, value in settings.items())
    )
    _say(", ".join(_versions(device)))
    _say(f"\n{'check':23}{'result':11}{'difference':12}{'loss':14}path")
    results = []
    for check in CHECKS:
        if check is FP8 and scaled.fp8_obstacle(device):
            continue
        if check is INT8:
            gpt.restart_megatron(args.timeout)
        results += [_run(check, setup, in_pieces) for in_pieces in ((False, True) if check.operations else (False,))]

    limit = f"{TOLERANCE[setup.dtype]:.0e}"
    if failed := results.count(FAILED):
        _say(f"\nFAILED: {failed} of {len(results)} checks. A difference of {limit} is allowed. Do not train this way.")
        return 1
    but = f", but {count} fell back from the path under test" if (count := results.count(FELL_BACK)) else ""
    _say(f"\nOK: all {len(results)} checks match stock Megatron within {limit} on {device.type.upper()}{but}.")
    return 0


def _run(check: Check, setup: Setup, in_pieces: bool) -> str:
    _say(f"{check.name + ' in pieces' * in_pieces:23}", end="")  # first, so that a hang or a crash shows its check
    try:
        result, why, path, difference, losses = judge(check, setup, in_pieces)
    except Exception:
        _say("error")
        raise
    loss = f"{losses[0]:.2f} -> {losses[-1]:.2f}" if losses else ""
    wrapped = f"\n{'':{_PATH_COLUMN}}".join(textwrap.wrap(path, _WIDTH - _PATH_COLUMN))
    _say(f"{result:11}{difference:<12.1e}{loss:13} {wrapped}")
    for line in textwrap.wrap(why, _WIDTH - 4):
        _say(f"    {line}")
    return result


def _versions(device: torch.device) -> Iterator[str]:
    yield from (f"mc2 {mc2.__version__}", f"Python {platform.python_version()}", f"torch {torch.__version__}")
    if device.type == "npu":
        torch_npu = sys.modules["torch_npu"]
        cann = getattr(torch_npu.npu.utils, "get_cann_version", str)()  # which older releases lack
        yield from (f"torch_npu {torch_npu.__version__}", f"CANN {cann or 'unknown'}")
    yield f"Megatron {sys.modules['megatron.core'].__version__}"
    yield f"MindSpeed {_installed('mindspeed')}" if "mindspeed.megatron_adaptor" in sys.modules else "no MindSpeed"


def _installed(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "from source"


def _fill_in_sizes(args: argparse.Namespace, device: torch.device) -> None:
    world, on_cpu = dist.get_world_size(), device.type == "cpu"
    args.tp = args.tp or (8 if world % 8 == 0 else world)
    if args.tp == 1:
        raise Mc2ValueError("TP=1 transfers nothing, so there is nothing to check. Make --ranks and --tp 2 or more.")
    args.dtype = args.dtype or ("float32" if on_cpu else "bfloat16")
    # The smallest k of any pass is hidden / TP.
    args.hidden = args.hidden or args.tp * (64 if on_cpu and args.mc2_backend != "ascend" else LEAST_K)
    args.seq_length = args.seq_length or 64 * args.tp
    for name, value, unit in (
        ("the number of ranks", world, args.tp),
        ("--hidden", args.hidden, args.tp * HEAD_SIZE),
        ("--seq-length", args.seq_length, args.tp),
    ):
        if value % unit:
            raise Mc2ValueError(f"{name} is {value}. With TP={args.tp}, make it a multiple of {unit}.")


def _read_text(args: argparse.Namespace) -> Tensor:
    """The text's bytes are its tokens, so no tokenizer is needed."""
    from pydoc_data.topics import topics

    content = args.text.read_bytes() if args.text else "".join(topics.values()).encode()
    if len(content) <= args.seq_length:
        raise Mc2ValueError(f"the text has {len(content)} bytes. Give more than {args.seq_length}, one sequence.")
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)


def _say(text: str, end: str = "\n") -> None:
    if dist.get_rank() == 0:
        print(text, end=end, flush=True)
