"""What Megatron lacks on any device without Apex and TransformerEngine: a norm, a resumable Adam, and a clear error."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from mc2.core.errors import Mc2RuntimeError
from mc2.core.patching import Feature, Patch, around
from mc2.layers.norm import Norm

_REFUSED = ("sequence_parallel", "layernorm_zero_centered_gamma", "persist_layer_norm", "memory_efficient_layer_norm")


def _build_norm(stock: Callable[..., Any], cls: type, config: Any, *args: Any, **kwargs: Any) -> torch.nn.Module:
    if any(getattr(config, option) for option in _REFUSED):
        return Norm(config, *args, **kwargs)
    return stock(cls, config, *args, **kwargs)


def _has_its_own_norm(module: ModuleType) -> bool:
    return module.WrappedTorchNorm.__module__ == module.__name__  # an adaptor's replacement needs no help


def _state_dict(stock: Callable[..., Any], self: Any) -> Any:
    if self.optimizer.state:
        return stock(self)
    # Megatron asks for this before it loads, and asserts that the empty state holds a step count.
    self.optimizer.state["before the first step"] = {"step": torch.zeros(())}
    try:
        return stock(self)
    finally:
        self.optimizer.state.clear()


def _load_state_dict(stock: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> None:
    stock(self, *args, **kwargs)
    # Megatron gives all parameters one counter, to which torch's Adam would add 1 for each of them.
    for state in self.optimizer.state.values():
        state["step"] = state["step"].clone()


@torch.no_grad()  # in fp32 it writes to a view of the parameter itself
def _set_states(stock: Callable[..., Any], self: Any, parameter: torch.Tensor, tensors: dict[str, Any]) -> None:
    # The count was loaded with the parameter groups. ``tensors`` has none, or the one from before the load.
    stock(self, parameter, {**tensors, "step": self._get_main_param_and_optimizer_states(parameter)["step"]})


def _make_spec(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    try:
        return stock(*args, **kwargs)
    except (NameError, TypeError) as error:  # on a name that was never imported, which later releases set to None
        if not ("name 'TE" in str(error) or "'NoneType' object is not callable" in str(error)):
            raise
        raise Mc2RuntimeError(
            "Megatron's default layer spec needs TransformerEngine, which is not installed. "
            "Add --transformer-impl local."
        ) from error


_NORM, _WHY = "torch_norm:WrappedTorchNorm.__new__", "it refuses sequence parallelism"
NORM = Feature(
    "the norm without Apex",
    [
        Patch(f"megatron.core.transformer.{_NORM}", around(_build_norm), _WHY, before="0.21", when=_has_its_own_norm),
        Patch(f"megatron.core.ops.norm.{_NORM}", around(_build_norm), _WHY, since="0.21", when=_has_its_own_norm),
    ],
)
_OF_ADAM: dict[str, Callable[..., Any]] = {
    "state_dict": _state_dict,
    "load_state_dict": _load_state_dict,
    "_set_main_param_and_optimizer_states": _set_states,
}
FEATURE = Feature(
    "Megatron without Apex and TransformerEngine",
    [
        *(
            Patch(
                f"megatron.core.optimizer.distrib_optimizer:DistributedOptimizer.{name}",
                around(wrapper),
                "keeps the step count of torch's Adam through a resume",
                when=lambda module: not module.HAVE_APEX_OR_TE,
            )
            for name, wrapper in _OF_ADAM.items()
        ),
        *(
            Patch(
                f"megatron.core.models.gpt.gpt_layer_specs:{name}",
                around(_make_spec),
                "names the flag for the local spec",
                before="0.20",
                when=lambda module: not module.HAVE_TE,
            )
            for name in ("get_gpt_layer_with_transformer_engine_spec", "get_gpt_decoder_block_spec")
        ),
    ],
)
