"""``mc2 verify``: train a small real GPT on real text, stock and fused, and compare the two at every step."""

import argparse
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

import mc2
from mc2.backends.ascend_limits import LEAST_K
from mc2.bench import gpt
from mc2.cli import ranks
from mc2.core import collectives, devices
from mc2.core.arguments import add_setting_flags, settings_from
from mc2.core.log import logger

# The largest relative difference, in a loss or in one parameter's gradient, that rounding explains.
_TOLERANCE = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}
_HEAD_SIZE = 32
_FLOAT16_LOSS_SCALE = 1024.0


class Difference(NamedTuple):
    size: float
    where: str


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="mc2 verify", description=__doc__.partition(": ")[2], allow_abbrev=False)
    ranks.add_arguments(parser)
    count: dict[str, Any] = {"type": ranks.positive, "metavar": "N"}
    parser.add_argument("--tp", **count, help="tensor-parallel size (default: all ranks, or 8 if there are more)")
    parser.add_argument("--dtype", choices=_TOLERANCE, help="default: bfloat16 on accelerators, float32 on CPU")
    parser.add_argument(
        "--hidden", **count, help="default: 256 a rank on accelerators, the operators' least; 64 on CPU"
    )
    parser.add_argument("--seq-length", **count, help="default: 64 a rank")
    parser.add_argument("--steps", **count, default=6, help="optimizer steps (default: 6)")
    parser.add_argument("--text", type=Path, metavar="FILE", help="default: Python's language reference")
    add_setting_flags(parser, ("backend", "schedule", "chunks", "all_gather_recomputation", "check", "tune"))
    args = parser.parse_args(argv)
    if args.text and not args.text.is_file():
        parser.error(f"there is no file {str(args.text)!r}. Name a text file, or drop --text.")
    return ranks.launch(["verify", *argv], args, lambda device: _verify(args, device))


def _verify(args: argparse.Namespace, device: torch.device) -> int:
    _fill_in_sizes(args, device)
    text = _read_text(args)
    group = gpt.start_megatron(args.tp, args.timeout)
    mc2.turbo_config.update(**settings_from(args))
    logger.disabled = True  # the report is printed below, whole
    _say(
        f"mc2 verify: {dist.get_world_size()} ranks on {device.type} ({devices.hardware_name(device)}), "
        f"TP={args.tp} with sequence parallelism, {args.dtype}, hidden {args.hidden}, {args.seq_length}x4 tokens"
    )
    worst = max(_train(args, text, device, group, frozen) for frozen in (False, True))
    paths = mc2.report()
    everyone = collectives.share((worst, paths.fused_calls), None, device)
    worst = max(Difference(*difference) for difference, _ in everyone)
    _say(f"\nPaths taken on rank 0:\n{paths}\n")
    if device.type == "npu" and not any(entry.backend == "ascend" for entry in paths):
        _say("Note: no call reached torch_npu's fused operators. The table says why.")
    if not worst.size <= _TOLERANCE[args.dtype]:
        _say(
            f"FAILED: mismatch of {worst.size:.2e} in {worst.where}; at most {_TOLERANCE[args.dtype]:.0e} is allowed. "
            "Run again with --mc2-check 1 to find the call, and do not train with these settings."
        )
        return 1
    if not all(fused_calls for _, fused_calls in everyone):
        _say("FAILED: nothing was fused. The table says why; it takes 2 or more ranks, and a backend that overlaps.")
        return 1
    _say(f"OK: fused matches stock to {worst.size:.2e} ({_TOLERANCE[args.dtype]:.0e} is allowed).")
    return 0


def _fill_in_sizes(args: argparse.Namespace, device: torch.device) -> None:
    world, on_cpu = dist.get_world_size(), device.type == "cpu"
    args.tp = args.tp or (8 if world % 8 == 0 else world)
    args.dtype = args.dtype or ("float32" if on_cpu else "bfloat16")
    # The smallest k of any pass is hidden / TP.
    args.hidden = args.hidden or args.tp * (64 if on_cpu and args.mc2_backend != "ascend" else LEAST_K)
    args.seq_length = args.seq_length or 64 * args.tp
    for name, value, unit in (
        ("the number of ranks", world, args.tp),
        ("--hidden", args.hidden, args.tp * _HEAD_SIZE),
        ("--seq-length", args.seq_length, args.tp),
    ):
        if value % unit:
            raise ValueError(f"mc2: {name} is {value}. With TP={args.tp}, make it a multiple of {unit}.")


def _read_text(args: argparse.Namespace) -> Tensor:
    """The text's bytes are its tokens, so no tokenizer is needed."""
    from pydoc_data.topics import topics

    content = args.text.read_bytes() if args.text else "".join(topics.values()).encode()
    if len(content) <= args.seq_length:
        raise ValueError(f"mc2: the text has {len(content)} bytes. Give more than {args.seq_length}, one sequence.")
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)


def _batches(args: argparse.Namespace, text: Tensor, device: torch.device) -> Iterator[Tensor]:
    windows = text.unfold(0, args.seq_length + 1, 1)
    for starts in torch.randint(len(windows), (args.steps, 4), generator=torch.Generator("cpu").manual_seed(0)):
        yield windows[starts].long().to(device)


def _train(
    args: argparse.Namespace, text: Tensor, device: torch.device, group: dist.ProcessGroup, frozen: bool
) -> Difference:
    """Both passes of a step start from the same weights, so that rounding cannot add up and hide a fault."""
    config = gpt.transformer_config(args.hidden, args.hidden // _HEAD_SIZE, 2, getattr(torch, args.dtype))
    model = gpt.build_gpt(config, LEAST_K * args.tp, args.seq_length, device)
    if frozen:
        gpt.freeze_linears(model)
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    scale = _FLOAT16_LOSS_SCALE if args.dtype == "float16" else 1.0
    optimizer = torch.optim.SGD(trained.values(), lr=0.1 / scale, momentum=0.5)
    kind = "frozen" if frozen else "trainable"
    _say(f"\n{kind.capitalize()} linears\nstep  stock loss  fused loss  largest gradient difference")
    worst = Difference(0.0, "")
    for step, tokens in enumerate(_batches(args, text, device), start=1):
        stock_loss = gpt.loss_and_backward(model, tokens, group, scale)
        stock = {name: parameter.grad for name, parameter in trained.items()}
        mc2.enable()
        fused_loss = gpt.loss_and_backward(model, tokens, group, scale)
        mc2.disable()
        gradient = max(Difference(_relative(trained[name].grad, grad), name) for name, grad in stock.items())
        gradient = max(Difference(*found) for found in collectives.share(gradient, group, device))
        _say(f"{step:4}  {float(stock_loss):10.6f}  {float(fused_loss):10.6f}  {gradient.size:.2e}  {gradient.where}")
        worst = max(
            worst,
            Difference(gradient.size, f"the gradient of {gradient.where} ({kind}, step {step})"),
            Difference(_relative(fused_loss, stock_loss), f"the loss ({kind}, step {step})"),
        )
        optimizer.step()
    return worst


def _relative(fused: Tensor | None, stock: Tensor | None) -> float:
    """Infinite for a NaN or a missing gradient, which ``max`` would otherwise pass over."""
    if fused is None or stock is None:
        return math.inf
    difference = float((fused.float() - stock.float()).norm() / stock.float().norm().clamp_min(1e-30))
    return math.inf if math.isnan(difference) else difference


def _say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)
