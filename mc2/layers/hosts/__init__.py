"""A host says where a package's linear layers can be entered. No other file tests a layer's class."""

from typing import Any, Protocol

from mc2.layers.experts import expert_linears
from mc2.layers.hosts import megatron, mindspeed, transformer_engine
from mc2.layers.run import LayerCall, LayerFacts


class Host(Protocol):
    """A host also declares the patches that lead its layers to ``run``, for ``patches/table.py``."""

    def is_column(self, module: Any, /) -> bool | None:
        """Whether the module splits its output features or its input features. None if it is not this host's."""

    def facts(self, layer: Any, /) -> LayerFacts:
        """What holds for every call of the layer."""

    def describe(self, layer: Any, /) -> LayerCall:
        """A call of the whole layer, as it is set right now."""

    def entered(self, cls: type, /) -> type:
        """The host's own class that ``cls`` comes from, subclassed so that its layers are always led to ``run``."""


HOSTS: tuple[Host, ...] = (megatron, mindspeed, transformer_engine, expert_linears)


def host_of(module: Any) -> Host | None:
    """The first claim wins."""
    return next((host for host in HOSTS if host.is_column(module) is not None), None)


def facts(layer: Any) -> LayerFacts:
    return _known_host(layer).facts(layer)


def describe(layer: Any) -> LayerCall:
    return _known_host(layer).describe(layer)


def _known_host(layer: Any) -> Host:
    host = host_of(layer)
    assert host is not None
    return host
