"""torch_npu's fused operators: their calls, and their limits (docs/ascend.md)."""
