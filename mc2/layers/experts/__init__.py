"""Grouped-GEMM experts, which keep all their weights in one module."""
