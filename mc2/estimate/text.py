"""What ``mc2 estimate`` prints: the paths, the modelled times, and what those rest on."""

import textwrap
from collections.abc import Iterator, Sequence

from tabulate import tabulate

from mc2.bench.rates import MIB
from mc2.core.call import dtype_name
from mc2.estimate import clock
from mc2.estimate.dry_run import LAYER, LOGITS, Job, Trace, mc2_trace, stock_trace
from mc2.estimate.events import Event, Kernel, Operator, Wait
from mc2.estimate.layers import padded_vocabulary
from mc2.estimate.machines import NODE, Machine
from mc2.ops.reporting import Report

_WIDTH = 116
Traces = Sequence[Trace]
"""Of one layer, and of the output layer."""


def estimate(name: str, job: Job, machine: Machine) -> str:
    ours = _traces(job, machine, with_mc2=True)
    sections = [_title(name, job, machine), _paths(ours), _listed("The paths assume:", _of_the_paths(job, machine))]
    if machine.measured_on is None and job.ranks > NODE:
        sections.append(
            f"There are no times, because the model's rates end at one node of {NODE} ranks. For {job.ranks}, measure "
            "your own with mc2 bench --cases rates --json FILE, and pass --machine FILE."
        )
    else:
        sections += [_times(job, machine, ours), _listed("The times assume:", _of_the_times(job, machine, ours))]
    return "\n\n".join(sections)


def _traces(job: Job, machine: Machine, with_mc2: bool) -> Traces:
    trace = mc2_trace if with_mc2 else stock_trace
    return [trace(job._replace(part=part), machine.device) for part in (LAYER, LOGITS)]


def _title(name: str, job: Job, machine: Machine) -> str:
    rank = job.settings.lora_rank
    weights = f"frozen weights with LoRA of rank {rank}" if rank else "frozen weights" if job.frozen else "trainable"
    return (
        f"mc2 estimate: {name} on {job.ranks} ranks ({machine.name}), {dtype_name(machine.device.dtype)}, "
        f"{job.model.length}x{job.model.batch} tokens, {weights}"
    )


def _paths(ours: Traces) -> str:
    report = Report(entry for trace in ours for entry in trace.report)
    return f"PATHS. These are exact: mc2's own rules chose them, as they would on that machine.\n\n{report}"


def _times(job: Job, machine: Machine, ours: Traces) -> str:
    stock = _traces(job, machine, with_mc2=False)
    runs = [("stock", stock, machine), ("mc2", ours, machine)]
    if _has_operators(ours):
        runs += [
            (f"mc2, if the operators hid {amount}", ours, machine._replace(operators_hide=share))
            for amount, share in (("nothing", 0.0), ("all they can", 1.0))
        ]
    if job.settings.backend != "pipelined":
        pipelined = _traces(job.with_settings(backend="pipelined"), machine, with_mc2=True)
        runs.append(("mc2, with --mc2-backend pipelined", pipelined, machine))
    runs.append(("stock, on a free link", stock, clock.with_free_link(machine)))

    times = [[clock.elapsed_us(trace.events, on, job.ranks) for trace in traces] for _, traces, on in runs]
    rows = []
    for (label, (layer, _), _), own in zip(runs, times, strict=True):
        pairs = [(f"{us / 1e3:.2f}", f"{of_stock / us:.2f}x") for us, of_stock in zip(own, times[0], strict=True)]
        rows.append((label, *pairs[0], *_counts(layer.events), *pairs[1]))
    headers = ("", "one layer, ms", "speed-up", "MiB copied", "kernels", "output layer, ms", "speed-up")
    body = tabulate(rows, headers, disable_numparse=True, colalign=("left", *["right"] * 6))
    return f"TIMES. These come from a model, and are NOT measurements. Forward and backward of the linears:\n\n{body}"


def _counts(events: Sequence[Event]) -> tuple[str, int]:
    copied = sum(event.bytes for event in events if isinstance(event, Kernel) and event.is_copy)
    return f"{copied / MIB:.0f}", sum(not isinstance(event, Wait) for event in events)


def _has_operators(traces: Traces) -> bool:
    return any(isinstance(event, Operator) for trace in traces for event in trace.events)


def _of_the_paths(job: Job, machine: Machine) -> Iterator[str]:
    model = job.model
    yield "Megatron's own linears, with --sequence-parallel."
    if machine.device.type == "npu":
        yield "That the ranks are in one node if they fit, and that no other group has called the operators."
    if (padded := padded_vocabulary(model, job.ranks)) != model.vocabulary:
        yield f"The vocabulary of {model.vocabulary:,} is padded to {padded:,}, as Megatron pads it by default."
    if model.query_groups < job.ranks:
        yield (
            f"A Megatron that takes fewer query groups ({model.query_groups}) than ranks, as 0.16 does and 0.12 does "
            "not. Its attention then makes one more gather, which is left out."
        )
    if not model.ffn:
        yield (
            "That a layer has only attention's two linears. The model's experts are LEFT OUT, because their transfers "
            "depend on the routing. mc2 bench --cases moe measures such a layer."
        )


def _of_the_times(job: Job, machine: Machine, ours: Traces) -> Iterator[str]:
    is_measured = machine.measured_on is not None
    yield (
        f"Matmuls at {machine.tflops:.3g} TFLOPS, less what their last wave of tiles wastes, and other kernels at "
        f"{machine.memory_gb_s:.0f} GB/s. {'Both were measured' if is_measured else 'Both are round assumptions'}. "
        f"Each kernel takes {machine.launch_us:g} us more to start."
    )
    collectives = {"all-gather": machine.gather, "reduce-scatter": machine.scatter, "all-to-all": machine.all_to_all}
    scale = clock.node_mib((job.ranks - 1) / job.ranks * MIB, machine, job.ranks)
    lines = ", ".join(f"{name} {each.fixed:.0f} + {each.per_mib * scale:.2f}" for name, each in collectives.items())
    yield f"Microseconds to start a collective, and for each MiB of its whole tensor: {lines}. {machine.source}"
    if _has_operators(ours):
        yield (
            f"A fused operator hides {machine.operators_hide:.0%} of the shorter of its matmul and its transfer. That "
            "is a guess: we found no timings of them. --operators-hide sets another share."
        )
    if job.settings.lora_rank:
        yield "Stock has the same adapters, over Megatron's layers, and sends their rows by plain collectives."
    if machine.one_queue:
        yield "No kernel starts before an earlier one has, since Megatron asks for CUDA_DEVICE_MAX_CONNECTIONS=1."
    if is_measured:
        yield "The host takes no time, which flatters a transfer in many pieces."
    else:
        yield (
            "The host takes no time, and a collective takes no cores or memory bandwidth from a matmul. Both flatter "
            "overlap. The model has not been compared with any accelerator."
        )
    yield (
        "That attention, norms, biases, the loss, the optimizer and the transfers of other parallelisms take no time. "
        "Overlap does not speed those up, so a whole step gains less."
    )


def _listed(title: str, items: Iterator[str]) -> str:
    wrapper = textwrap.TextWrapper(_WIDTH, initial_indent="- ", subsequent_indent="  ", break_on_hyphens=False)
    return "\n".join([title, *map(wrapper.fill, items)])
