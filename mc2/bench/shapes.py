"""The shapes and the named models that the benchmark runs, and that ``mc2 estimate`` models."""

import argparse
import math
import re
from typing import Any, NamedTuple


class Shape(NamedTuple):
    """One rank's matmul: ``rows`` counts the whole group's, and the weight's shard is ``[n, k]``."""

    rows: int
    k: int
    n: int

    def __str__(self) -> str:
        return f"{self.rows}x{self.k}x{self.n}"


class Model(NamedTuple):
    hidden: int
    ffn: int
    heads: int
    query_groups: int
    vocabulary: int
    length: int
    batch: int
    llama_style: bool = True
    head_size: int | None = None  # if it is not hidden / heads

    @property
    def attended(self) -> int:
        """The width of attention's output."""
        return self.heads * self.head_size if self.head_size else self.hidden

    @property
    def qkv(self) -> int:
        return self.attended + 2 * self.query_groups * (self.attended // self.heads)

    def linears(self, world: int) -> list[tuple[str, Shape]]:
        rows = self.length * self.batch
        return [
            ("column", Shape(rows, self.hidden, self.qkv // world)),
            ("row", Shape(rows, self.attended // world, self.hidden)),
            ("column", Shape(rows, self.hidden, self.ffn * (2 if self.llama_style else 1) // world)),
            ("row", Shape(rows, self.ffn // world, self.hidden)),
        ]

    def widened(self, hidden: int) -> "Model":
        """The model with at least this hidden size, and its other widths in proportion."""
        factor = math.ceil(hidden / self.hidden)
        widths = ("hidden", "ffn", "heads", "query_groups")
        wider: dict[str, Any] = {name: factor * getattr(self, name) for name in widths}
        return self._replace(**wider, vocabulary=max(self.vocabulary, wider["hidden"]))


MODELS = {
    "small": Model(512, 2048, 8, 8, 4096, 128, 8, llama_style=False),
    "llama2-7b": Model(4096, 11008, 32, 32, 32000, 4096, 1),
    "llama2-70b": Model(8192, 28672, 64, 8, 32000, 4096, 1),
    "qwen2.5-7b": Model(3584, 18944, 28, 4, 152064, 4096, 1),
    "qwen2.5-72b": Model(8192, 29568, 64, 8, 152064, 4096, 1),
    "qwen3-8b": Model(4096, 12288, 32, 8, 151936, 4096, 1),
    "qwen3-32b": Model(5120, 25600, 64, 8, 151936, 4096, 1, head_size=128),
}
DEFAULT_SHAPE, MOE_SHAPE = Shape(2048, 1024, 1024), Shape(1024, 1024, 512)


def loss_shape(model: Model | None, world: int) -> Shape:
    """The tokens, the hidden size and one rank's part of the vocabulary."""
    if model is None:
        return Shape(8192 // world * world, 512, 32768 // world)
    return Shape(model.length * model.batch, model.hidden, model.vocabulary // world)


def parse_shape(text: str) -> Shape:
    sizes = re.split(r"\s*[x\N{MULTIPLICATION SIGN},]\s*", text.strip().lower())
    if len(sizes) != 3 or not all(size.isdecimal() and int(size) > 0 for size in sizes):
        raise argparse.ArgumentTypeError(f"must be ROWSxKxN, such as {DEFAULT_SHAPE}, not {text!r}")
    return Shape(*map(int, sizes))
