"""Hides tensor-parallel communication behind the matmuls of sequence-parallel linears.

Importing mc2 imports none of Megatron, torch_npu and transformers.
"""

from mc2 import hf, lora
from mc2.autograd.functions import (
    ColumnSeqParallelLinear,
    ColumnSeqParallelLinearWithFrozenWeight,
    RowSeqParallelLinear,
    RowSeqParallelLinearWithFrozenWeight,
    column_parallel_linear,
    row_parallel_linear,
)
from mc2.autograd.loss import linear_cross_entropy
from mc2.core.config import turbo_config
from mc2.layers.quantization import quantize
from mc2.ops.operations import all_gather_matmul, matmul_all_reduce, matmul_reduce_scatter
from mc2.ops.profiling import profile
from mc2.ops.reporting import report
from mc2.patches.activation import activate
from mc2.patches.monitor.comparing import comparison
from mc2.patches.switch import add_arguments, disable, enable, initialize_cfg_from_args

__version__ = "0.1.0"

__all__ = [
    "ColumnSeqParallelLinear",
    "ColumnSeqParallelLinearWithFrozenWeight",
    "RowSeqParallelLinear",
    "RowSeqParallelLinearWithFrozenWeight",
    "activate",
    "add_arguments",
    "all_gather_matmul",
    "column_parallel_linear",
    "comparison",
    "disable",
    "enable",
    "hf",
    "initialize_cfg_from_args",
    "linear_cross_entropy",
    "lora",
    "matmul_all_reduce",
    "matmul_reduce_scatter",
    "profile",
    "quantize",
    "report",
    "row_parallel_linear",
    "turbo_config",
]
