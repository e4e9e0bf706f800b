"""``mc2 bench``: time mc2 against stock Megatron, the best serial pair and plain chunked collectives."""

import argparse
import importlib.util
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from tqdm import tqdm

import mc2
from mc2.backends import scaled
from mc2.backends.ascend.limits import LEAST_K
from mc2.bench import gpt, link, outputs, rates, results
from mc2.bench.cases import GEMM, LOCAL_EXPERTS, LORA_RANK, MC2, PAIR, TRANSFER, Cases, fused
from mc2.bench.shapes import DEFAULT_SHAPE, MODELS, MOE_SHAPE, Shape, loss_shape, parse_shape
from mc2.bench.timing import Variant, compare
from mc2.cli import ranks
from mc2.core import devices, eight_bit
from mc2.core.arguments import add_setting_flags, settings_from
from mc2.core.call import ALL_REDUCE, GATHER, SCATTER
from mc2.core.errors import Mc2ValueError
from mc2.core.files import replacing, user_path
from mc2.core.log import logger

_GROUPS = ("ops", "layers", "step", "lora", "all-reduce", "uneven", "quantized", "loss", "moe", "fp8")
_RATES = "rates"  # not a comparison: it measures the machine, for mc2 estimate

Planned = tuple[str, str, Callable[[], list[Variant]]]
"""A case's name, its shape, and how to build it. Cases are built one at a time, to save memory."""


def main(argv: list[str]) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    args.cases = args.cases or (("ops", "layers") if args.shape and not args.model else ("ops", "layers", "step"))
    if args.chart and not importlib.util.find_spec("matplotlib"):
        parser.error("--chart needs matplotlib: pip install matplotlib")
    if args.chart and args.chart.suffix not in (".png", ".svg", ".pdf"):
        parser.error("--chart must end in .png, .svg or .pdf")
    if unused := _unused_flag(args):
        parser.error(f"{unused} has no effect on --cases {' '.join(args.cases)} as given. Drop it, or add a case.")
    if _RATES in args.cases and len(args.link or ()) > 1:
        parser.error("--cases rates describes one machine. Give one --link, and run it again for the next.")
    files = [os.path.realpath(user_path(file)) for file in (args.json, args.chart, args.mc2_tune) if file]
    if len(set(files)) < len(files):
        parser.error("two of --json, --chart and --mc2-tune name one file. Give each its own.")
    try:
        outputs.check_replaceable(args.json, outputs.is_our_json)
        outputs.check_replaceable(args.chart, outputs.is_our_chart)
    except OSError as error:
        parser.error(str(error))
    if args.link:
        if args.device not in ("auto", "cpu") or (ranks.is_rank() and not link.is_private()):
            parser.error(
                "--link limits CPU ranks that bench starts itself. Drop --link, or drop torchrun and --device."
            )
        args.device = "cpu"
        if not ranks.is_rank():
            link.enter_private_namespace(["bench", *argv])
    return ranks.launch(["bench", *argv], args, partial(_bench, args))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="mc2 bench", description=__doc__.partition(": ")[2], allow_abbrev=False)
    ranks.add_arguments(parser)
    several: dict[str, Any] = {"nargs": "+", "action": "extend"}
    parser.add_argument(
        "--shape",
        **several,
        type=parse_shape,
        metavar="ROWSxKxN",
        help=f"one rank's matmul, with the whole group's rows (default: the model's four, or else {DEFAULT_SHAPE})",
    )
    parser.add_argument(
        "--model",
        choices=MODELS,
        help="whose linears and GPT step to time (default step: small, on NPUs widened to the operators' least k)",
    )
    parser.add_argument("--seq-length", type=ranks.positive, metavar="N", help="in place of the model's")
    parser.add_argument(
        "--cases",
        **several,
        choices=(*_GROUPS, _RATES),
        help="default: ops layers step; no step for a bare --shape. "
        "rates measures this machine for `mc2 estimate --machine`",
    )
    parser.add_argument("--dtype", choices=("float32", "bfloat16", "float16"), help="default: bfloat16; float32 on CPU")
    parser.add_argument(
        "--link",
        **several,
        type=link.parse_link,
        metavar="RATE",
        help="run CPU ranks on a loopback limited to RATE, such as 1gbit; "
        "0.75x finds the rate at which the first shape's gather takes 0.75 of its GEMM",
    )
    parser.add_argument("--repeats", type=ranks.positive, default=7, metavar="N", help="samples of each (default: 7)")
    parser.add_argument("--json", type=user_path, metavar="FILE", help="also write the results here")
    parser.add_argument("--chart", type=user_path, metavar="FILE", help="also draw them here, as .png, .svg or .pdf")
    add_setting_flags(parser, ("backend", "schedule", "chunks", "all_gather_recomputation", "tune"))
    return parser


def _reading_cases(args: argparse.Namespace) -> set[str]:
    """A link's rate is found on the first shape, as the case ops runs it."""
    return {*args.cases, *["ops"] * any(wanted.ratio for wanted in args.link or ())}


def _unused_flag(args: argparse.Namespace) -> str | None:
    """The first flag that was given, and that none of the chosen cases reads."""
    cases = _reading_cases(args)
    of_the_model = {"step"} if args.shape or not args.model else set(_GROUPS) - {"moe"}
    readers = {
        "shape": set(_GROUPS) - {"step"},
        "model": of_the_model,
        "seq_length": of_the_model,
        "mc2_all_gather_recomputation": {"layers", "step", "fp8", *["moe"] * (not args.shape)},
        **dict.fromkeys(("chart", "mc2_backend", "mc2_schedule", "mc2_chunks"), set(_GROUPS) & set(args.cases)),
        "mc2_tune": set(_GROUPS) - {"loss", *["moe"] * bool(args.shape)},  # without --shape, moe also times a step
    }
    unused = (name for name, reading in readers.items() if getattr(args, name) is not None and not cases & reading)
    return next((f"--{name.replace('_', '-')}" for name in unused), None)


def _bench(args: argparse.Namespace, device: torch.device) -> int:
    world, is_rank_0 = dist.get_world_size(), dist.get_rank() == 0
    dtype = args.dtype or ("float32" if device.type == "cpu" else "bfloat16")
    linears = _linears(args, world, device)
    mc2.turbo_config.update(**settings_from(args))
    if "fp8" in args.cases and (obstacle := scaled.fp8_obstacle(device)):
        raise Mc2ValueError(f"{obstacle}. Drop fp8 from --cases.")
    if _RATES in args.cases and world == 1:
        raise Mc2ValueError("one rank has no transfers to measure. Give --cases rates 2 ranks or more.")
    logger.disabled = True  # every enable() would log its report
    cases = Cases(gpt.start_megatron(world, args.timeout), device, getattr(torch, dtype))
    document = describe(device, dtype)
    if is_rank_0:
        print("mc2 bench:", document["setup"], flush=True)
    planned = list(_plan(args, cases, linears))

    links = args.link or [link.Link()]
    progress = tqdm(total=len(links) * len(planned) * args.repeats, disable=None if is_rank_0 else True, leave=False)
    for wanted in links:
        rate = calibrate(cases, linears[0][1], wanted.ratio, device) if wanted.ratio else wanted.rate
        if rate:
            link.set_rate(rate)
        if _RATES in args.cases:
            found = rates.measure(gpt.tensor_parallel_group(), device, getattr(torch, dtype), args.repeats)
            document[_RATES] = found | {"link_bits_per_second": rate}
            if is_rank_0:
                progress.write("\n" + rates.table(found))
                _write_json(args.json, document)
        for name, shape, build in planned:
            progress.set_description(name)
            variants = build()
            if rate and name.startswith(("GPT", "MoE")):
                variants.append(Variant(f"{MC2}, unlimited link", variants[-1].run, partial(_unlimited, rate)))
            figures = compare(variants, args.repeats, device, progress.update)
            results.add_ratios(figures)
            case = {"name": name, "shape": shape, "link_bits_per_second": rate, "contenders": figures}
            document["cases"].append(case)
            if is_rank_0:
                done = f"[{len(document['cases'])}/{len(links) * len(planned)}] "
                progress.write("\n" + done + results.table(case))
                _write_json(args.json, document)
    progress.close()
    if is_rank_0 and args.chart:
        outputs.check_replaceable(args.chart, outputs.is_our_chart)
        results.draw_chart(document, args.chart)
    return 0


def _linears(args: argparse.Namespace, world: int, device: torch.device) -> list[tuple[str, Shape]]:
    model = MODELS[args.model or "small"]
    if not args.model and (device.type == "npu" or args.mc2_backend == "ascend"):
        model = model.widened(LEAST_K * world)  # the smallest k of any pass is hidden / TP
    args.gpt = model = model._replace(length=args.seq_length or model.length)
    if args.model and not args.shape:
        linears = model.linears(world)
    else:
        linears = [(kind, shape) for shape in args.shape or [DEFAULT_SHAPE] for kind in ("column", "row")]
    sizes = [(f"the rows of {shape}", shape.rows) for _, shape in linears if _reading_cases(args) != {_RATES}]
    if "step" in args.cases or (args.model and not args.shape):
        sizes += [("the model's query groups", model.query_groups), ("the sequence length", model.length)]
    for name, size in sizes:
        if size % world:
            raise Mc2ValueError(f"{world} ranks do not divide {name} ({size}). Change that, or --ranks.")
    return linears


def _plan(args: argparse.Namespace, cases: Cases, linears: list[tuple[str, Shape]]) -> Iterator[Planned]:
    states = {"trainable": False, "frozen": True}
    operations = {"column": GATHER, "row": SCATTER}
    if "ops" in args.cases:
        for kind, shape in linears:
            yield operations[kind], str(shape), partial(cases.operation, kind, shape)
    for kind, shape in linears:
        if "all-reduce" in args.cases and kind == "row":
            yield ALL_REDUCE, str(shape), partial(cases.all_reduce, shape)
        if "uneven" in args.cases:
            yield f"{operations[kind]}, shards of 3:1", str(shape), partial(cases.uneven, kind, shape)
    if "layers" in args.cases:
        for kind, shape in linears:
            for state, frozen in states.items():
                yield f"{kind} layer, {state}", str(shape), partial(cases.layer, kind, shape, frozen)
    if "lora" in args.cases:
        for kind, shape in [*linears, (PAIR, linears[0][1])]:
            yield f"{kind} layer, LoRA rank {LORA_RANK}", str(shape), partial(cases.lora, kind, shape)
    if "step" in args.cases:
        sizes = f"hidden {args.gpt.hidden}, 2 layers, {args.gpt.length}x{args.gpt.batch} tokens"
        for state, frozen in states.items():
            yield f"GPT step, {state}", sizes, partial(cases.step, args.gpt, frozen)
    if "fp8" in args.cases:
        for shape in args.shape or [linears[0][1]]:
            yield f"{PAIR} layer, trained in FP8", str(shape), partial(cases.in_fp8, shape)
    if "loss" in args.cases:
        for shape in args.shape or [loss_shape(args.gpt if args.model else None, dist.get_world_size())]:
            for state, frozen in states.items():
                yield f"output layer and loss, {state}", str(shape), partial(cases.loss, shape, frozen)
    if "moe" in args.cases:
        for shape in args.shape or [MOE_SHAPE]:
            for count, name in ((LOCAL_EXPERTS, f"{LOCAL_EXPERTS} experts"), (1, "one expert")):
                yield f"MoE layer, {name} a rank", str(shape), partial(cases.moe_layer, shape, count)
        if not args.shape:
            yield "MoE step", f"{MOE_SHAPE}, 2 layers", partial(cases.moe_step, MOE_SHAPE)
    if "quantized" in args.cases:
        yield from _plan_quantized(args, cases, [shape for kind, shape in linears if kind == "column"])


def _plan_quantized(args: argparse.Namespace, cases: Cases, shapes: list[Shape]) -> Iterator[Planned]:
    """These come last, on a new group: one that has run the 16-bit operators cannot run the int8 ones."""
    new_group = cache(partial(cases.use_new_group, args.timeout))

    def build(shape: Shape, bits: str) -> list[Variant]:
        new_group()
        return cases.quantized(shape, bits)

    for bits in eight_bit.KINDS:
        if not (obstacle := cases.why_not_quantized(bits)):
            yield from ((f"{GATHER}, {bits}", str(shape), partial(build, shape, bits)) for shape in shapes)
        elif dist.get_rank() == 0:
            print(f"The {bits} case is left out: {obstacle}", flush=True)


def calibrate(cases: Cases, shape: Shape, ratio: float, device: torch.device) -> float:
    """The rate at which the shape's gather takes ``ratio`` of the time of its GEMM."""
    parts = [variant for variant in cases.operation("column", shape) if variant.name in (GEMM, TRANSFER)]
    rate = 1e9
    for _ in range(3):
        link.set_rate(rate)
        figures = compare(parts, 5, device)
        rate = min(100e9, rate * figures[TRANSFER]["median_ms"] / (ratio * figures[GEMM]["median_ms"]))
    return rate


@contextmanager
def _unlimited(rate: float) -> Iterator[None]:
    link.set_rate(None)
    with fused():
        yield
    link.set_rate(rate)


def describe(device: torch.device, dtype: str) -> dict[str, Any]:
    import megatron.core

    world, hardware = dist.get_world_size(), devices.hardware_name(device)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    oversubscribed = device.type == "cpu" and int(os.environ.get("LOCAL_WORLD_SIZE", world)) > cores
    return {
        "version": outputs.FORMAT_VERSION,
        "setup": f"{world} {device.type.upper()} ranks ({hardware}, {dist.get_backend()}), {dtype}"
        + (f", oversubscribed on {cores} cores" if oversubscribed else ""),
        "device": device.type,
        "hardware": hardware,
        "ranks": world,
        "oversubscribed": oversubscribed,
        "dtype": dtype,
        "torch": torch.__version__,
        "megatron": megatron.core.__version__,
        "settings": repr(mc2.turbo_config),
        "cases": [],
    }


def _write_json(path: Path | None, document: dict[str, Any]) -> None:
    if path:
        outputs.check_replaceable(path, outputs.is_our_json)  # a long run leaves time for another file to appear
        with replacing(path) as draft:
            draft.write_text(json.dumps(document, indent=1) + "\n")
