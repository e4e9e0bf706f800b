"""Styles for ``torch.distributed.tensor.parallel.parallelize_module`` that fuse an ``nn.Linear``. No Megatron needed.

They shard the weights as PyTorch's styles of the same names do, so checkpoints and FSDP2 see no difference.
"""

from mc2.styles.linears import ColwiseParallel, RowwiseParallel
from mc2.styles.shared import SharedColwiseParallel

__all__ = ["ColwiseParallel", "RowwiseParallel", "SharedColwiseParallel"]
