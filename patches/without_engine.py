"""Without TransformerEngine, Megatron's default layer spec fails on a name that it never imported."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt

from mc2.core import patch_state
from mc2.core.errors import Mc2RuntimeError


def apply() -> None:
    if patch_state.first_time("without_engine"):
        wrapt.register_post_import_hook(_explain_failures, "megatron.core.models.gpt.gpt_layer_specs")


def _explain_failures(specs: ModuleType) -> None:
    if not getattr(specs, "HAVE_TE", True):  # the newest releases explain it themselves
        for name in ("get_gpt_layer_with_transformer_engine_spec", "get_gpt_decoder_block_spec"):
            wrapt.wrap_function_wrapper(specs, name, _explain)


def _explain(make_spec: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    try:
        return make_spec(*args, **kwargs)
    except (NameError, TypeError) as error:  # later releases set the name to None
        if not ("name 'TE" in str(error) or "'NoneType' object is not callable" in str(error)):
            raise
        raise Mc2RuntimeError(
            "Megatron's default layer spec needs TransformerEngine, which is not installed. "
            "Add --transformer-impl local."
        ) from error
