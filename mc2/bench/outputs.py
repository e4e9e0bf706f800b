"""Recognizing the files that the benchmark wrote, so that it replaces only those."""

import json
import re
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from mc2.bench.cases import MC2
from mc2.bench.results import COLOURS
from mc2.bench.timing import STOCK
from mc2.core.files import check_writable

FORMAT_VERSION = 1
_KEYS = "version setup device hardware ranks oversubscribed dtype torch megatron settings cases"


def check_replaceable(path: Path | None, is_ours: Callable[[Path], bool]) -> None:
    if path is None:
        return
    check_writable(path)
    with suppress(ValueError, zlib.error):  # it is not even of that format
        if not path.exists() or path.stat().st_size == 0 or is_ours(path):
            return
    raise FileExistsError(f"mc2 bench cannot tell that it wrote {path}. Move that away, or name another file.")


def is_our_json(path: Path) -> bool:
    found = json.loads(path.read_bytes())
    keys = found.keys() - {"rates"} if isinstance(found, dict) else None
    return keys == set(_KEYS.split()) and found["version"] == FORMAT_VERSION


def is_our_chart(path: Path) -> bool:
    """A chart has no mark of mc2's. But it has matplotlib's, and every chart has bars in two of our own colours."""
    from matplotlib.colors import to_rgb
    from PIL import Image  # which matplotlib requires

    content, colours = path.read_bytes(), [COLOURS[name] for name in (STOCK, MC2)]
    if b"matplotlib.org" not in content:
        return False
    if content.startswith(b"\x89PNG"):
        with Image.open(path) as image:
            counts = image.convert("RGB").getcolors(image.width * image.height) or []
        return {tuple(bytes.fromhex(colour[1:])) for colour in colours} <= {pixel for _, pixel in counts}
    if content.startswith(b"%PDF"):
        streams = re.findall(rb"/FlateDecode[^>]*>>\s*stream\n(.*?)endstream", content, re.DOTALL)
        content = b"".join(map(zlib.decompress, streams))
        colours = [f"{channel:.10f}".rstrip("0") for colour in colours for channel in to_rgb(colour)]
    return all(colour.encode() in content for colour in colours)
