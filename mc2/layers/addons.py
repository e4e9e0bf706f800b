"""Giving one layer a precision or an adapter. It then passes through ``run`` even while mc2 is disabled."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mc2.layers.hosts import host_of
from mc2.layers.model_layers import Linear, checkpoint_entry
from mc2.layers.run import NO_ADDONS, addons_of


class AddOnTensor(NamedTuple):
    """A tensor that an add-on keeps on its layer."""

    name: str
    dim: int | None  # on which the group splits it
    key: str  # in a distributed checkpoint
    is_gated: bool = False  # whether it is stored as a gate half and another half
    is_stacked: bool = True  # whether all layers share the key, which leaves gaps if only some have the add-on
    keeps_dtype: bool = False  # through .to() and .bfloat16()


class AddOn:
    tensors: list[AddOnTensor]

    def bypassed(self, x: Tensor, out: Tensor) -> Tensor:
        """The right output for a subclass that does its own matmul, whole or in slices, and never calls ``run``."""
        raise NotImplementedError

    def saving(self, state: dict[str, Any], prefix: str) -> None:
        """Change the layer's entries of a state dict that has just been written."""

    def loading(self, state: dict[str, Any], prefix: str) -> None:
        """Check or change them before they are read."""


def attach(linear: Linear, **slots: AddOn | None) -> None:
    """Fill or empty the slots ``precision`` and ``adapter``. A layer left with no add-on has its own class again."""
    layer, own = linear.layer, vars(linear.layer)
    addons = addons_of(layer)._replace(**slots)
    plain: type = getattr(layer, "mc2_plain_class", type(layer))
    if addons == NO_ADDONS or (host := host_of(layer)) is None:
        layer.__class__ = plain
        del own["mc2_addons"]
    else:
        layer.__class__ = _with_addons(plain, host.entered(plain))
        own.update(mc2_addons=addons, mc2_name=linear.name.rpartition(".")[2])


@functools.cache
def _with_addons(plain: type, entered: type) -> type:
    # mc2's class comes after any subclass in the MRO, so the subclass's own forward still runs.
    bases = (entered,) if issubclass(entered, plain) else (plain, entered)
    return type(plain.__name__, (_WithAddOns, *bases), {"mc2_plain_class": plain})


class _WithAddOns(torch.nn.Module):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        vars(self)["mc2_has_run"] = False
        out, *rest = super().forward(*args, **kwargs)
        if not self.mc2_has_run:
            x = args[0] if args else kwargs.get("input_", next(iter(kwargs.values())))
            for addon in self._addons():
                out = addon.bypassed(x, out)
        return out, *rest

    def _addons(self) -> Iterator[AddOn]:
        return filter(None, addons_of(self))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        uncast = [
            getattr(self, tensor.name) for addon in self._addons() for tensor in addon.tensors if tensor.keeps_dtype
        ]

        def keeping_dtype(tensor: Tensor) -> Tensor:
            changed = fn(tensor)
            is_kept = changed.dtype != tensor.dtype and any(tensor is other for other in uncast)
            return tensor.to(changed.device) if is_kept else changed

        return super()._apply(keeping_dtype, recurse)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for addon in self._addons():
            addon.saving(destination, prefix)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        for addon in self._addons():
            addon.loading(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def sharded_state_dict(self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None) -> Any:
        entries = super().sharded_state_dict(prefix, sharded_offsets, metadata)  # type: ignore[misc]
        weight_entry, place = entries[prefix + "weight"], "".join(f".{index}" for _, index, _ in sharded_offsets)
        for addon in self._addons():
            for name, dim, key, is_gated, is_stacked, _ in addon.tensors:
                key, offsets = (prefix + key, sharded_offsets) if is_stacked else (prefix + key + place, ())
                entries[prefix + name] = checkpoint_entry(
                    self, getattr(self, name), key, dim, is_gated, offsets, weight_entry
                )
        return entries
