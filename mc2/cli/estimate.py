"""``mc2 estimate``: show the path of each of a job's linears, and model its time, with no accelerator and no peers."""

import argparse
import sys

from mc2.bench.shapes import MODELS
from mc2.cli import ranks
from mc2.core import arguments
from mc2.core.config import Kind, Settings, at_least
from mc2.core.errors import Mc2ValueError, reason_of
from mc2.core.files import user_path
from mc2.core.validation import validate
from mc2.estimate import measured, models, text
from mc2.estimate.dry_run import Job
from mc2.estimate.machines import MACHINES, NODE, Machine

_MODELLED = ("backend", "schedule", "chunks", "all_gather_recomputation", "lora_rank", "lora_dropout", "lora_targets")
_WHY_REFUSED = {
    **dict.fromkeys(("precision", "quantize"), "the model has no rates for eight-bit matmuls"),
    **dict.fromkeys(("moe", "grouped_experts"), "experts are left out, since their transfers depend on the routing"),
    "fused_loss": "the loss is left out",
    "tune": "tuning needs the real machine. --mc2-schedule and --mc2-chunks estimate a given plan",
    "hf_model": "--model names the model here",
}
_SHARE = Kind("a number from 0 to 1", lambda share: 0 <= share <= 1, float, "SHARE")


def main(argv: list[str]) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    try:
        machine = _machine(args)
        job = _job(args, machine)
        ranks.prepare_megatron("cpu", args)
        print(text.estimate(args.model, job, machine))
    except (Mc2ValueError, ModuleNotFoundError) as error:
        print(f"mc2 estimate: {reason_of(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("mc2 estimate: interrupted.", file=sys.stderr)
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="mc2 estimate", description=__doc__.partition(": ")[2], allow_abbrev=False)
    parser.add_argument(
        "--model",
        required=True,
        metavar="NAME",
        help=f"{', '.join(MODELS)}, or a Hugging Face name or folder, of which only the config is read",
    )
    parser.add_argument(
        "--machine",
        required=True,
        metavar="NAME",
        help=f"{', '.join(MACHINES)}, or a file from `mc2 bench --cases rates --json FILE`",
    )
    parser.add_argument(
        "--ranks",
        type=arguments.converter(at_least(2)),
        metavar="N",
        help=f"the tensor-parallel size (default: {NODE}, or the file's)",
    )
    parser.add_argument("--seq-length", type=ranks.positive, metavar="N", help="default: 4096, or the preset's")
    parser.add_argument("--micro-batch-size", type=ranks.positive, metavar="N", help="default: 1, or the preset's")
    parser.add_argument("--frozen", action="store_true", help="the weights get no gradients, as with --mc2-lora-rank")
    parser.add_argument(
        "--operators-hide",
        type=arguments.converter(_SHARE),
        metavar="SHARE",
        help="how much a fused operator hides of the shorter of its matmul and its transfer "
        f"(default: {MACHINES['a2'].operators_hide})",
    )
    # A job's flags can be pasted in. Those that are not modelled are known too, so that the error can say why.
    for action in arguments.add_arguments(parser)._actions:
        if "mc2" in action.dest and action.dest.removeprefix("mc2_") not in _MODELLED:
            action.help = argparse.SUPPRESS
    return parser


def _machine(args: argparse.Namespace) -> Machine:
    if not (machine := MACHINES.get(args.machine.lower())):
        if not (args.machine and user_path(args.machine).exists()):
            raise Mc2ValueError(f"--machine {args.machine} is no file, and none of {', '.join(MACHINES)}.")
        machine = measured.read_machine(user_path(args.machine))
    if args.mc2_backend == "ascend" and machine.device.type != "npu":
        raise Mc2ValueError(f"--mc2-backend ascend needs an NPU, and the machine is {machine.name}. Drop the flag.")
    if args.operators_hide is None:
        return machine
    if not Settings(backend=args.mc2_backend or "auto").wants_operators(machine.device):
        raise Mc2ValueError("--operators-hide has no effect, because no fused operator runs here. Drop it.")
    return machine._replace(operators_hide=args.operators_hide)


def _job(args: argparse.Namespace, machine: Machine) -> Job:
    given = arguments.settings_from(args)
    for name in (name for name in given if name not in _MODELLED):
        why = _WHY_REFUSED.get(name, "it changes no linear's path or modelled time")
        raise Mc2ValueError(f"{arguments.flag_of(name)} cannot be estimated: {why}. Drop it.")
    validate(settings := Settings(**given), use_mc2=True)
    count = args.ranks or machine.measured_on or NODE
    if machine.measured_on not in (None, count):
        raise Mc2ValueError(
            f"{args.machine} was measured on {machine.measured_on} ranks, and says nothing of {count}. "
            f"Drop --ranks, or measure again on {count}."
        )
    model = models.model_named(args.model)
    model = model._replace(length=args.seq_length or model.length, batch=args.micro_batch_size or model.batch)
    models.check_split(model, count)
    return Job(model, count, args.frozen, settings)
