"""A benchmark, not a test: how well ``mc2 estimate`` predicts the speedups that two CPU ranks measure.

python -m tests.estimate_vs_measured [--repeats N] [--links RATIO ...] [--tokens N] [--hidden N]

On each link, the ranks measure their rates as ``mc2 bench --cases rates`` does, and in turn with those they time the
very layer that the estimate traces. Nothing is fitted to the layer's times.
A link is given as by ``mc2 bench --link 0.75x``.
"""

import argparse
import json
import operator
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from tabulate import tabulate

from mc2.bench import gpt, link, rates
from mc2.bench.cases import Cases, fused
from mc2.bench.shapes import DEFAULT_SHAPE, Model
from mc2.bench.timing import Variant, milliseconds
from mc2.cli import bench, ranks
from mc2.estimate.dry_run import Job, modelled_times
from mc2.estimate.layers import Parts
from mc2.estimate.measured import machine_of

RANKS, TOLERANCE = 2, 0.1
STATES = {"trainable": False, "frozen": True}


def model_of(args):
    return Model(args.hidden, 2 * args.hidden, 8, 8, 256, args.tokens, 1)


def layer_step(model, frozen):
    parts = Parts(model, RANKS, torch.float32).requires_grad_(not frozen)
    for weight in parts.parameters():
        torch.nn.init.normal_(weight, std=0.02)
    x, grad = torch.randn(2, model.length // RANKS, 1, model.hidden)

    def run():
        parts.zero_grad()
        parts.layer(x.detach().requires_grad_()).backward(grad)

    return run


def measure(args):
    """On each rank. The first writes, for each link, what mc2 bench would and the layer's milliseconds."""
    torch.distributed.init_process_group("gloo")
    device, group, found = torch.device("cpu"), gpt.start_megatron(RANKS, 300), []
    even = bench.calibrate(Cases(group, device, torch.float32), DEFAULT_SHAPE, 1.0, device)
    for ratio in args.links:
        link.set_rate(even / ratio)
        trials, layers = rates.Trials(group, device, torch.float32), []
        for frozen in STATES.values():
            run = layer_step(model_of(args), frozen)
            layers += [Variant("stock", run), Variant("mc2", run, fused)]
        samples = milliseconds([*layers, *trials.variants], args.repeats, device)
        document = bench.describe(device, "float32") | {"rates": trials.rates(samples[len(layers) :])}
        times = {state: samples[2 * index : 2 * index + 2] for index, state in enumerate(STATES)}
        found.append((even / ratio, document, times))
    if torch.distributed.get_rank() == 0:
        args.into.write_text(json.dumps(found))
    torch.distributed.destroy_process_group()


def measure_on_a_private_link():
    outer = {"MC2_OUTER_NETNS": os.readlink("/proc/self/ns/net"), "GLOO_SOCKET_IFNAME": "lo", "PATH": link._PATH}
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--nproc-per-node={RANKS}"]
    private = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    with tempfile.TemporaryDirectory() as folder:
        command = [*private, *torchrun, "-m", __spec__.name, *sys.argv[1:], f"--into={folder}/found.json"]
        subprocess.run(command, env=os.environ | outer | {"OMP_NUM_THREADS": "1"}, check=True)
        return json.loads(Path(folder, "found.json").read_text())


def compare(args):
    rows, errors = [], []
    for rate, document, times in measure_on_a_private_link():
        print(f"{rate / 1e9:.2f} Gbit/s, {rates.table(document['rates'])}\n")
        for state, (stock, ours) in times.items():
            modelled = modelled_times(Job(model_of(args), RANKS, STATES[state]), machine_of(document))
            speedup = statistics.median(map(operator.truediv, stock, ours))  # neighbours share the machine's state
            errors.append(modelled.speedup / speedup - 1)
            pairs = (statistics.median(stock), modelled.stock / 1e3), (statistics.median(ours), modelled.mc2 / 1e3)
            cells = [f"{measured:.0f} ({predicted:.0f})" for measured, predicted in pairs]
            speedups = f"{speedup:.2f} ({modelled.speedup:.2f})"
            rows.append((f"{rate / 1e9:.2f}", state, *cells, speedups, f"{errors[-1]:+.1%}"))
    headers = ("Gbit/s", "weights", "stock ms", "mc2 ms", "speedup", "error")
    print(f"Measured, and in brackets modelled:\n{tabulate(rows, headers, disable_numparse=True)}")
    print(f"The largest error is {max(map(abs, errors)):.1%}, and {TOLERANCE:.0%} is allowed.")
    return int(max(map(abs, errors)) > TOLERANCE)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument("--links", type=float, nargs="+", default=[0.3, 0.6, 1.0], metavar="RATIO")
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--hidden", type=int, default=768)
    parser.add_argument("--into", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    ranks.prepare_megatron("cpu", arguments)
    sys.exit(measure(arguments) if arguments.into else compare(arguments))
