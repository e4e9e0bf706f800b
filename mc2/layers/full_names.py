"""Each module's name within the whole model, such as decoder.layers.17.mlp.linear_fc1, for the place of a hang."""

from typing import Any

from torch.nn import ModuleList


def note_block(name: str, block: Any) -> None:
    """Name everything in a block of transformer layers. Their numbers run across all pipeline stages, from 0."""
    layers = getattr(block, "_modules", {}).get("layers")
    for layer in layers if isinstance(layers, ModuleList) else ():
        if isinstance(number := getattr(layer, "layer_number", None), int):
            for full_name, module in layer.named_modules(prefix=f"{name}.layers.{number - 1}".lstrip(".")):
                vars(module).setdefault("mc2_full_name", full_name)
