"""Stand-ins for MindSpeed and MindSpeed-LLM, importable under their names. For the real, see real_mindspeed.py."""

import contextlib
import importlib
import sys
from pathlib import Path
from unittest import mock

from mc2.layers.hosts import mindspeed_lora

LINEARS = "mindspeed.te.pytorch.module.linear"
NORM_LINEARS = "mindspeed.te.pytorch.module.layernorm_column_parallel_linear"
LORA_FUSION = "mindspeed_llm.tasks.posttrain.lora.cc_lora_forward"


@contextlib.contextmanager
def installed():
    """Also a decorator. Each use imports the modules afresh."""
    mindspeed_lora.ON_QUANTIZED_LAYERS.undo()
    try:
        with mock.patch.object(sys, "path", [str(Path(__file__).parent / "fakes"), *sys.path]):
            yield
    finally:
        for name in [name for name in sys.modules if name.startswith("mindspeed")]:
            del sys.modules[name]


def classes():
    linears = importlib.import_module(LINEARS)
    norm = importlib.import_module(NORM_LINEARS).TELayerNormColumnParallelLinear
    return {"column": linears.TEColumnParallelLinear, "row": linears.TERowParallelLinear, "norm": norm}


def default_spec():
    """The layer spec that MindSpeed's core_r0.16.0 builds when given no flag."""
    from mc2.spec import get_gpt_layer_spec

    spec, theirs = get_gpt_layer_spec(), classes()
    attention, mlp = spec.submodules.self_attention.submodules, spec.submodules.mlp
    mlp = mlp.keywords["submodules"] if hasattr(mlp, "keywords") else mlp.submodules
    attention.linear_qkv = mlp.linear_fc1 = theirs["norm"]
    attention.linear_proj = mlp.linear_fc2 = theirs["row"]
    return spec
