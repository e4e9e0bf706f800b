"""The adaptation to CPU answers CUDA's calls, and changes nothing that works without it."""

import copy
import logging
import pickle
from unittest import mock

import pytest
import torch

from tests.support import models
from tests.support.pool import on_ranks


def six(x):
    made = torch.zeros(2) + torch.tensor([1.0, 0.0]) + torch.arange(2) + torch.full((2,), 2.0)
    return (made + torch.empty_like(x).fill_(2) + x).to(torch.float64)


@on_ranks(1, cpu_only=True)
def test_cuda_means_the_cpu():
    x = torch.ones(2, device="cuda:1", pin_memory=True)
    moved = (x, x.cuda(), x.to("cuda", torch.int8), x.to(device=torch.device("cuda")), torch.Tensor.to(x, "cuda"))
    layers = (torch.nn.Linear(2, 2, device="cuda"), torch.nn.Linear(2, 2).to("cuda").cuda())
    assert {tensor.device.type for tensor in (*moved, *(layer.weight for layer in layers))} == {"cpu"}
    assert moved[2].dtype == torch.int8


@on_ranks(1, cpu_only=True)
def test_torch_still_knows_its_own_functions():
    with torch.device("meta"):
        made = (torch.empty(2), torch.tensor([1]), torch.randint(3, (2,)), torch.nn.Linear(2, 2).weight)
    assert all(tensor.is_meta for tensor in made)
    assert torch.ones(1).type(torch.tensor([1]).type()).dtype == torch.int64
    assert torch.jit.script(six)(torch.ones(2)).tolist() == [6, 6]
    assert torch.nn.LazyLinear(2).to(torch.float64).weight.dtype == torch.float64  # a subclass with a table
    for duplicate in (copy.copy, copy.deepcopy, lambda function: pickle.loads(pickle.dumps(function))):
        assert duplicate(torch.Tensor.to)(duplicate(torch.ones)(1), torch.int8).tolist() == [1]
    assert type("Holder", (), {"make": torch.ones})().make(1).tolist() == [1]


@on_ranks(1, cpu_only=True)
@pytest.mark.parametrize(
    ("name", "file", "count", "seed"),
    [
        ("megatron.core.random", "/lib/site-packages/megatron/core/random.py", 1, 2),
        ("__main__", "/lib/site-packages/trainer/__main__.py", 1, 1),
        ("helper", "/home/me/helper.py", 1, 1),
        ("lightning", "/lib/site-packages/lightning/__init__.py", 0, 1),
    ],
)
def test_libraries_count_no_gpu_and_only_megatron_seeds_it(name, file, count, seed):
    torch.manual_seed(1)
    code = compile("torch.cuda.manual_seed(2) or torch.cuda.device_count()", file, "eval")
    assert (eval(code, {"__name__": name, "torch": torch}), torch.initial_seed()) == (count, seed)


@pytest.mark.megatron
@on_ranks(2, cpu_only=True)
def test_megatrons_forked_generator_differs_by_rank_and_is_quiet():
    from megatron.core.tensor_parallel import get_cuda_rng_tracker

    models.start()
    logger = logging.getLogger("megatron.core.tensor_parallel.random")
    with mock.patch.object(logger, "callHandlers") as emitted:
        with get_cuda_rng_tracker().fork():
            forked = torch.rand(1).item()
        logger.warning("any other warning")
    assert [call.args[0].getMessage() for call in emitted.call_args_list] == ["any other warning"]
    draws = [None, None]
    torch.distributed.all_gather_object(draws, (forked, torch.rand(1).item()))
    assert [first == second for first, second in zip(*draws, strict=True)] == [False, True]
