"""Resuming Megatron's distributed optimizer where it falls back to torch's Adam, without Apex or TransformerEngine."""

import functools
from types import ModuleType
from typing import Any

import torch
import wrapt

from mc2.core import patch_state


def apply() -> None:
    if patch_state.first_time("torch_adam"):
        wrapt.register_post_import_hook(_mend_steps, "megatron.core.optimizer.distrib_optimizer")


def _mend_steps(module: ModuleType) -> None:
    if vars(module).get("HAVE_APEX_OR_TE", True):
        return
    cls = module.DistributedOptimizer
    save, load, fill = cls.state_dict, cls.load_state_dict, cls._set_main_param_and_optimizer_states

    @functools.wraps(save)
    def state_dict(self: Any) -> Any:
        if self.optimizer.state:
            return save(self)
        # Megatron asks for this before it loads, and asserts that the empty state holds a step count.
        self.optimizer.state["before the first step"] = {"step": torch.zeros(())}
        try:
            return save(self)
        finally:
            self.optimizer.state.clear()

    @functools.wraps(load)
    def load_state_dict(self: Any, *args: Any, **kwargs: Any) -> None:
        load(self, *args, **kwargs)
        # Megatron gives all parameters one counter, to which torch's Adam would add 1 for each of them.
        for state in self.optimizer.state.values():
            state["step"] = state["step"].clone()

    @functools.wraps(fill)
    @torch.no_grad()  # in fp32 it writes to a view of the parameter itself
    def fill_keeping_step(self: Any, parameter: torch.Tensor, tensors: dict[str, Any]) -> None:
        # The count was loaded with the parameter groups. ``tensors`` has none, or the one from before the load.
        fill(self, parameter, {**tensors, "step": self._get_main_param_and_optimizer_states(parameter)["step"]})

    cls.state_dict, cls.load_state_dict = state_dict, load_state_dict
    cls._set_main_param_and_optimizer_states = fill_keeping_step
