"""Real ranks for the tests: a pool of processes that is reused while the world size stays the same."""

import contextlib
import datetime
import faulthandler
import functools
import gc
import importlib
import inspect
import multiprocessing
import multiprocessing.connection
import os
import tempfile
import time
import traceback
import weakref

import psutil
import pytest
import torch
import torch.distributed as dist

from mc2.core import devices
from mc2.core.log import say_once
from mc2.ops import attention_check, checking

ACCELERATOR, ACCELERATOR_COUNT = devices.accelerators()
GROUP_TIMEOUT = 90
TEST_TIMEOUT = 120

os.environ["OMP_NUM_THREADS"] = "1"
_context = multiprocessing.get_context("forkserver")
# Forking from a process that has imported Megatron starts eight ranks in a fraction of a second.
_context.set_forkserver_preload(["torch"] if ACCELERATOR_COUNT else ["tests.support.preload"])
_pools = {}
_device = torch.device("cpu")
lasting_groups = weakref.WeakSet()
"""Groups that a rank keeps from test to test. It destroys the others, since each gloo group has a thread that polls."""


def device():
    """The device of the rank that calls this."""
    return _device


class Pool:
    def __init__(self, world, cpu_only=False, group_timeout=GROUP_TIMEOUT, prepare=None):
        """``prepare`` runs in new processes, before Megatron is imported, and returns their type of device."""
        context = _context if prepare is None else multiprocessing.get_context("spawn")
        device_type = ACCELERATOR if world <= ACCELERATOR_COUNT and not cpu_only else "cpu"
        self._folder = tempfile.TemporaryDirectory()
        self.pipes, self.processes = [], []
        for rank in range(world):
            ours, theirs = context.Pipe()
            arguments = (theirs, rank, world, device_type, self._folder.name, group_timeout, prepare)
            self.processes.append(context.Process(target=_serve, args=arguments))
            self.processes[-1].start()
            self.pipes.append(ours)
            theirs.close()

    def run(self, function, **arguments):
        """Each rank's result. The first error, or a hang, fails the test."""
        results = {}
        for rank, (status, value) in self.outcomes(function, **arguments):
            if status == "skipped":
                pytest.skip(value)
            if status != "ok":
                pytest.fail(f"rank {rank} {status}:\n{value}", pytrace=False)
            results[rank] = value
        return [results[rank] for rank in sorted(results)]

    def outcomes(self, function, **arguments):
        for pipe in self.pipes:
            pipe.send((function.__module__, function.__name__, arguments))
        waiting, deadline = list(self.pipes), time.monotonic() + TEST_TIMEOUT
        while waiting:
            ready = multiprocessing.connection.wait(waiting, max(0, deadline - time.monotonic()))
            if not ready:
                pytest.fail(f"ranks {[self.pipes.index(pipe) for pipe in waiting]} hang", pytrace=False)
            for pipe in ready:
                waiting.remove(pipe)
                try:
                    outcome = pipe.recv()
                except EOFError:
                    outcome = ("died", "")
                yield self.pipes.index(pipe), outcome

    def close(self):
        for process in self.processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                for child in psutil.Process(process.pid).children(recursive=True):
                    child.kill()  # Megatron's checkpoint writer starts one that would live on
            process.kill()
        for process in self.processes:
            process.join()
        self._folder.cleanup()


def run_on(world, function, /, cpu_only=False, prepare=None, **arguments):
    key = (world, cpu_only and ACCELERATOR_COUNT > 0, GROUP_TIMEOUT, prepare)
    if key not in _pools:
        close_pools()  # an idle rank's gloo threads keep polling
        _pools[key] = Pool(*key)
    try:
        return _pools[key].run(function, **arguments)
    except BaseException:
        _pools.pop(key).close()  # its ranks may be in the middle of a transfer
        raise


def on_ranks(*worlds, cpu_only=False, prepare=None):
    """Run the test's body on every rank of a pool, once for each world size."""

    def decorate(body):
        @functools.wraps(body)
        def test(world, **arguments):
            run_on(world, body, cpu_only, prepare, **arguments)

        names = ["world", *inspect.signature(body).parameters]
        test.__signature__ = inspect.Signature([inspect.Parameter(n, inspect.Parameter.KEYWORD_ONLY) for n in names])
        test.body = body
        return pytest.mark.parametrize("world", worlds)(test)

    return decorate


def destroy_groups(but=()):
    groups = [
        group for group in dist.distributed_c10d._world.pg_map if group is not dist.group.WORLD and group not in but
    ]
    while groups:
        dist.destroy_process_group(groups.pop())
        if not groups:
            gc.collect()


def close_pools():
    while _pools:
        _pools.popitem()[1].close()


def _serve(pipe, rank, world, device_type, folder, group_timeout, prepare):
    global _device
    from mc2.patches.device import adapt_megatron_to

    device_type = prepare() if prepare else device_type
    adapt_megatron_to(device_type)
    torch.set_num_threads(1)
    if device_type != "cpu":
        _device = torch.device(device_type, rank)
        torch.get_device_module(device_type).set_device(_device)
    dist.init_process_group(
        devices.DIST_BACKEND[device_type],
        store=dist.FileStore(os.path.join(folder, "store"), world),
        rank=rank,
        world_size=world,
        timeout=datetime.timedelta(seconds=group_timeout),
    )
    with contextlib.suppress(EOFError):
        while True:
            pipe.send(_call(*pipe.recv()))


def _call(module, name, arguments):
    import mc2

    faulthandler.dump_traceback_later(TEST_TIMEOUT - 2)  # shows where a rank hangs
    try:
        destroy_groups(but=lasting_groups)
        function = getattr(importlib.import_module(module), name)
        mc2.report(reset=True)
        say_once.cache_clear()
        checking._checked.clear()  # a group that lasts would remember the shapes of an earlier test
        attention_check.checked.clear()
        with mc2.turbo_config.override():
            return "ok", getattr(function, "body", function)(**arguments)
    except pytest.skip.Exception as skipped:
        return "skipped", str(skipped)
    except BaseException:
        return "failed", traceback.format_exc()
    finally:
        faulthandler.cancel_dump_traceback_later()
        mc2.disable()
