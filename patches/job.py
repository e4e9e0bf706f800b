"""The flags that change a script's model: each model that it builds is filled, adapted and quantized, in that order.

That is before Megatron moves it to the device, and before DDP and the optimizer take their copies.
The hooks stay for good, and do nothing while the settings are unset.
"""

import argparse
import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import wrapt
from torch.optim.optimizer import register_optimizer_step_pre_hook

from mc2.core import patch_state
from mc2.core.arguments import flag_of, settings_from
from mc2.core.config import Settings, current_settings, turbo_config
from mc2.core.errors import Mc2RuntimeError, Mc2ValueError
from mc2.core.validation import changed, validate
from mc2.layers.experts.expert_linears import ExpertLinear
from mc2.layers.model_layers import parallel_linears
from mc2.layers.quantization import quantize
from mc2.lora.injection import adapters_of

from . import hf_job, job_checkpoints, lora_job
from .wrapping import wrap_everywhere

_MODELS = {
    "megatron.core.models.gpt.gpt_model": "GPTModel",
    "megatron.core.models.bert.bert_model": "BertModel",
    "megatron.core.models.T5.t5_model": "T5Model",
}
_FOR_MEGATRON_LM = ("quantize", "lora_load", "lora_checkpoints", "lora_save")  # they act in its loading and saving


class _Prepared(NamedTuple):
    """A model as it was filled and adapted."""

    children: set[str]
    modules: weakref.WeakSet[Any]


_prepared: weakref.WeakKeyDictionary[Any, _Prepared] = weakref.WeakKeyDictionary()  # until their first step


def checked_settings(given: dict[str, Any], use_mc2: bool) -> dict[str, Any]:
    """The given settings, completed from the files that they name, or an error. It changes nothing."""
    with turbo_config.override(**given):
        hf_job.named_checkpoint()
        given = given | lora_job.options_from_adapter()
    validate(current_settings().replace(**given), use_mc2)
    return given


def take_settings(given: dict[str, Any], use_mc2: bool) -> None:
    turbo_config.update(**checked_settings(given, use_mc2))


def refuse_late_settings() -> None:
    """``turbo_config`` can be assigned at any time, and only the ways of turning mc2 on prepare the model."""
    validate(current_settings(), use_mc2=True)
    if _is_asked() and "job" not in patch_state.applied_for_good:
        raise Mc2RuntimeError(
            "lora_rank and hf_model act while the model is built, and were set after mc2.enable(). "
            "Pass them to mc2.enable(), before the model is built."
        )


def apply_if_asked() -> None:
    """Nothing here imports Megatron: each hook waits for its module."""
    if not _is_asked() or not patch_state.first_time("job"):
        return
    guard, adapt = register_optimizer_step_pre_hook(_refuse_another_model), lora_job.apply()
    register_optimizer_step_pre_hook(_refuse_rebuilt_layers)

    def prepare(build: Callable[..., None], model: Any, args: Any, kwargs: Any) -> None:
        is_outermost = "mc2_in_init" not in vars(model)
        vars(model)["mc2_in_init"] = True
        build(*args, **kwargs)
        if is_outermost:
            del vars(model)["mc2_in_init"]
        if not _is_asked():
            return
        settings = current_settings()
        # Pipeline stages build their chunks out of step, so no collective here may leave a tensor-parallel group.
        if model not in _prepared or _rebuilt_layer(model):  # a base class's __init__ may have done it
            _check_script(settings)
            with _without_added_modules(model):
                for _, adapter in adapters_of(model):
                    adapter.remove()
                hf_job.fill(model)
                adapt(model)
                _prepared[model] = _Prepared({*model._modules, *model._parameters}, weakref.WeakSet(model.modules()))
        if is_outermost and settings.quantize:
            quantize(model, settings.quantize)
        guard.remove()
        if patch_state.first_time("job checkpoints"):
            wrapt.register_post_import_hook(_follow_checkpoints, "megatron.training.training")

    for module, name in _MODELS.items():
        wrapt.register_post_import_hook(functools.partial(_wrap_every_init, name, prepare), module)
    wrapt.register_post_import_hook(
        lambda arguments: wrap_everywhere(arguments, "parse_args", _parse_args), "megatron.training.arguments"
    )


def follow_parser(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Megatron-LM validates its arguments and builds the model before a script can call anything else."""
    if (parse := parser.parse_known_args) is getattr(parser, "mc2_parse", None):
        return parser

    def parse_known_args(args: Any = None, namespace: Any = None) -> Any:
        parsed, rest = parse(args, namespace)
        if not hasattr(parsed, "make_vocab_size_divisible_by"):  # it is not Megatron-LM's parser
            return parsed, rest
        try:
            if (given := settings_from(parsed)).keys() & {"hf_model", *_FOR_MEGATRON_LM}:
                take_settings(given, getattr(parsed, "use_mc2", False))
                apply_if_asked()
            if checkpoint := hf_job.named_checkpoint():
                hf_job.supply(parser, lambda into: parse(args, into)[0], parsed, checkpoint)
        except ValueError as error:
            parser.exit(2, f"{error}\n")
        return parsed, rest

    vars(parser).update(parse_known_args=parse_known_args, mc2_parse=parse_known_args)
    return parser


def _parse_args(parse_args: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    def with_provider(extra_args_provider: Any = None, *rest: Any, **options: Any) -> Any:
        extend = extra_args_provider or (lambda parser: parser)
        return parse_args(lambda parser: follow_parser(extend(parser)), *rest, **options)

    return with_provider(*args, **kwargs)


def _is_asked() -> bool:
    return current_settings().lora_rank is not None or current_settings().hf_model is not None


def _rebuilt_layer(model: Any) -> str | None:
    """The name of a linear that was put in since the model was prepared. A new head of the model's own is not one."""
    children, modules = _prepared[model]
    # mc2 itself gives grouped experts their linears, when it adapts or quantizes them.
    new = (x.name for x in parallel_linears(model) if x.layer not in modules and not isinstance(x.layer, ExpertLinear))
    return next((name for name in new if name.partition(".")[0] in children), None)


@contextmanager
def _without_added_modules(model: Any) -> Iterator[None]:
    """What a subclass adds beside Megatron's modules, such as a value head, is neither filled nor frozen."""
    own = {table: vars(model)[table] for table in ("_modules", "_parameters")}
    if model in _prepared:
        known = _prepared[model].children
        vars(model).update({table: {name: x for name, x in own[table].items() if name in known} for table in own})
    try:
        yield
    finally:
        vars(model).update(own)


def _refuse_rebuilt_layers(*_: Any) -> None:
    for model in list(_prepared):
        name = _rebuilt_layer(model)
        del _prepared[model]
        if name:
            raise Mc2RuntimeError(
                f"the script replaced {name} after it had built the model, so mc2's flags did not reach that "
                "layer. Build it in the model's __init__, or call mc2.lora.inject afterwards in place of the flags."
            )


def _check_script(settings: Settings) -> None:
    if not (flags := [flag_of(name) for name in _FOR_MEGATRON_LM if name in changed(settings)]):
        return
    if "megatron.training" not in sys.modules:
        raise Mc2ValueError(
            f"{flags[0]} needs Megatron-LM's training loop, and this script has its own. "
            "Call mc2.quantize, mc2.lora.load and mc2.lora.save in it, in place of such flags."
        )
    job_checkpoints.check_arguments()
    lora_job.check_arguments()


def _follow_checkpoints(training: Any) -> None:
    """MindSpeed swaps these functions wherever it finds the same object, and may never call the one that it replaced.

    So the hooks go on after the model is built, when MindSpeed has finished.
    """
    job_checkpoints.apply(training)
    lora_job.follow_saves(training)


def _wrap_every_init(name: str, wrapper: Callable[..., Any], module: Any) -> None:
    """Of the class and of its subclasses, present and future: MindSpeed-LLM's GPTModel skips its base's."""

    def wrap(cls: Any) -> None:
        if "__init__" in vars(cls):
            wrapt.wrap_function_wrapper(cls, "__init__", wrapper)
        for subclass in cls.__subclasses__():
            wrap(subclass)

    def init_subclass(cls: Any, /, **options: Any) -> None:
        super(model, cls).__init_subclass__(**options)
        wrap(cls)

    model: Any = getattr(module, name)
    wrap(model)
    model.__init_subclass__ = classmethod(init_subclass)


def _refuse_another_model(*_: Any) -> None:
    if current_settings().hf_model is not None:
        raise Mc2RuntimeError(
            "--mc2-hf-model fills megatron.core's GPTModel, and the script has built none since the flag was "
            "read. Launch it through `mc2 run`, or call mc2.hf.load in place of the flag."
        )
    if current_settings().lora_rank is not None:
        raise Mc2RuntimeError(
            f"--mc2-lora-rank adapts megatron.core's {', '.join(_MODELS.values())}, and the script built none "
            "of them. Call mc2.lora.inject on its model in place of the flag."
        )
