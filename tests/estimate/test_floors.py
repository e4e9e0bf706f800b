"""By the model, the pipelined backend's default rule never loses, and gains at the size that users run."""

import itertools

import pytest

from mc2.estimate.machines import MACHINES
from tests.support.estimates import apart, times

pytestmark = pytest.mark.megatron

# For Llama-2 70B on 8 ranks: (tokens, frozen) and the least speedup.
FLOORS = {(4096, False): 1.04, (4096, True): 1.08, (16384, False): 1.08, (16384, True): 1.16}


def speedups(model, ranks, tokens, frozen):
    return {name: times(model, name, ranks, tokens, frozen, backend="pipelined").speedup for name in MACHINES}


@apart
def test_a_large_model_gains_on_every_machine():
    for case, floor in FLOORS.items():
        found = speedups("llama2-70b", 8, *case)
        assert min(found.values()) >= floor, (case, found)


@pytest.mark.slow
@apart
def test_no_model_loses():
    models = ("small", "llama2-7b", "qwen3-8b", "qwen3-32b", "llama2-70b")
    for index, case in enumerate(itertools.product(models, (2, 4, 8), (512, 1024, 2048, 3072, 8192))):
        found = speedups(*case, frozen=index % 2 == 0)
        assert min(found.values()) >= 0.99, (case, found)
