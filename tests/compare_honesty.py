"""A benchmark, not a test: whether --mc2-compare tells the truth, for a GPT on two CPU ranks.

python -m tests.compare_honesty [--pairs 20] [--runs 10] [--hidden 512]

It needs two idle cores, and what ``mc2 bench --link`` needs.
"""

import argparse
import json
import logging
import os
import random
import statistics
import subprocess
import sys
import time
from unittest import mock

RATE, LENGTH, BATCH, VOCABULARY, DELAY = 1e9, 128, 8, 1024, 0.01


def launch(job):
    """In processes of its own, and a private network. It gives what rank 0 printed last."""
    outer = {"MC2_OUTER_NETNS": os.readlink("/proc/self/ns/net"), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    outer["PATH"] = os.pathsep.join((os.environ["PATH"], "/usr/sbin", "/sbin"))
    ranks = [sys.executable, "-m", "torch.distributed.run", "--master-addr", "127.0.0.1", "--nproc-per-node", "2"]
    command = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh", *ranks, "-m", __spec__.name]
    done = subprocess.run(
        [*command, *sys.argv[1:], "--job", job], env=os.environ | outer, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def main():
    stock, found, fused = (launch(job) for job in ("stock", "compare", "mc2"))
    verdicts, limited, delayed = found["same"], found["limited"], found["delayed"]
    same = verdicts.count("no difference")
    print(f"Both arms the same: no difference in {same} of {len(verdicts)} runs. The lengths vary in half of them.")
    print(
        f"At {RATE / 1e9:g} Gbit/s: {summary(limited)}. Two separate runs give {stock:.0f} ms / {fused:.0f} ms = "
        f"{stock / fused:.3f}, from which that is {limited['speedup'] * fused / stock - 1:+.1%}."
    )
    print(
        f"With {1e3 * DELAY:g} ms planted in each of mc2's transfers: {summary(delayed)}. "
        f"keeps_mc2 is {delayed['keeps_mc2']}, and the next step met the delay {found['delays_afterwards']} times."
    )


def summary(result):
    return "{}, {:.3f} ({:.3f} to {:.3f})".format(result["verdict"], result["speedup"], *result["interval"])


def training(hidden, group, lengths=lambda: LENGTH):
    """A function that trains for some steps, and gives the milliseconds of each."""
    import torch

    from mc2.bench import gpt

    config = gpt.transformer_config(hidden, 4, 2, torch.float32)
    model = gpt.build_gpt(config, VOCABULARY, LENGTH, torch.device("cpu"))
    optimizer, tokens = torch.optim.SGD(model.parameters(), lr=1e-4), torch.randint(VOCABULARY, (BATCH, LENGTH + 1))

    def step():
        began = time.perf_counter()
        gpt.loss_and_backward(model, tokens[:, : lengths() + 1], group)
        optimizer.step()
        return 1e3 * (time.perf_counter() - began)

    return lambda steps: [step() for _ in range(steps)]


def compared(train, pairs, afterwards=lambda: None):
    import mc2

    mc2.enable(compare=pairs)
    train(2 * pairs + 4)
    afterwards()
    mc2.disable()
    assert mc2.comparison()["finished"]
    return mc2.comparison()


def comparisons(args, group):
    from mc2.bench import link
    from mc2.ops import dispatch
    from mc2.patches.monitor import comparing

    found = {"limited": compared(training(args.hidden, group), args.pairs)}
    link.set_rate(None)
    lengths, small = random.Random(0), args.hidden // 4
    fixed, varying = training(small, group), training(small, group, lambda: 8 * lengths.randint(4, LENGTH // 8))
    with mock.patch.object(comparing, "set_overlap", lambda is_on: None):  # so both arms have mc2
        found["same"] = [compared((fixed, varying)[run % 2], args.pairs)["verdict"] for run in range(args.runs)]

    def late(*arguments, stock=dispatch.decide):
        delays.append(time.sleep(DELAY))
        return stock(*arguments)

    def one_more_step():
        delays.clear()
        fixed(1)
        found["delays_afterwards"] = len(delays)

    delays = []
    with mock.patch.object(dispatch, "decide", late):
        found["delayed"] = compared(fixed, args.pairs, one_more_step)
    return found


def on_a_rank(args):
    import torch.distributed as dist

    import mc2
    from mc2.bench import gpt, link
    from mc2.patches.device import adapt_megatron_to

    adapt_megatron_to("cpu")
    logging.getLogger("mc2").setLevel(logging.ERROR)
    dist.init_process_group("gloo")
    group = gpt.start_megatron(2, 300)
    link.set_rate(RATE)
    if args.job == "compare":
        found = comparisons(args, group)
    else:
        if args.job == "mc2":
            mc2.enable()
        found = statistics.median(training(args.hidden, group)(2 + 2 * args.pairs)[2:])
    if dist.get_rank() == 0:
        print(json.dumps(found), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("--pairs", 20), ("--runs", 10), ("--hidden", 512)):
        parser.add_argument(name, type=int, default=default)
    parser.add_argument("--job", help=argparse.SUPPRESS)
    args = parser.parse_args()
    on_a_rank(args) if args.job else main()
