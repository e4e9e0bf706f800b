"""What the ranks tell each other, since a pipeline stage or an expert rank sees only some of the layers."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mc2.core import collectives, devices
from mc2.core.errors import Mc2ValueError, reason_of
from mc2.layers.model_layers import Model, chunks_of


def holds_every_layer(model: Model) -> bool:
    configs = [getattr(module, "config", None) for chunk in chunks_of(model) for module in chunk.modules()]
    sizes = ("pipeline_model_parallel_size", "expert_model_parallel_size")
    return all(getattr(config, size, 1) == 1 for config in configs for size in sizes)


def from_all(value: Any, alone: bool = False) -> list[Any]:
    """Every rank's JSON value. ``alone`` says that they cannot differ, so that nothing need be sent."""
    return [value] if alone else collectives.share(value, None, devices.transfer_device())


@contextmanager
def failing_together(alone: bool = False) -> Iterator[None]:
    """A failure on one rank is raised on all, so that none is left waiting."""
    problem = None
    try:
        yield
    except (OSError, ValueError) as error:
        problem = reason_of(error)
    if problems := list(filter(None, from_all(problem, alone))):
        raise Mc2ValueError(problems[0])
