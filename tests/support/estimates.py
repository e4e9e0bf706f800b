"""Estimates for the tests. An estimate plays a rank itself, so it cannot run in one of the pool's."""

import functools
import importlib
from concurrent.futures import ProcessPoolExecutor

from mc2.bench.shapes import MODELS
from mc2.estimate.dry_run import Job, modelled_times
from mc2.estimate.machines import MACHINES
from tests.support import pool


def job(model, ranks, tokens, frozen=False, **settings):
    return Job(MODELS[model]._replace(length=tokens), ranks, frozen).with_settings(**settings)


def times(model, machine, ranks, tokens, frozen=False, **settings):
    """One layer's modelled ``stock``, ``mc2``, ``free_link`` and ``speedup``, in a test that runs ``@apart``.

    A call takes about 40 ms. Loop over the machines innermost, since they share traces.
    """
    return modelled_times(job(model, ranks, tokens, frozen, **settings), MACHINES[machine])


def in_a_new_process(function, *args):
    """The function's result. That process has already imported Megatron."""
    with ProcessPoolExecutor(1, pool._context) as process:
        return process.submit(function, *args).result()


def apart(body):
    """Run the test's body in a new process."""

    @functools.wraps(body)
    def test(**arguments):
        in_a_new_process(_call, body.__module__, body.__name__, arguments)

    return test


def _call(module, name, arguments):
    getattr(importlib.import_module(module), name).__wrapped__(**arguments)
