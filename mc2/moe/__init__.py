"""The routed part of an MoE layer, with its all-to-alls hidden behind the experts (docs/fusion.md)."""
