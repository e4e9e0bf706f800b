"""The figures that follow from the times, as a table and as a chart."""

from pathlib import Path
from typing import Any

from tabulate import tabulate

from mc2.bench.cases import CHUNKED, DIRECT, GEMM, MC2, SERIAL, TRANSFER
from mc2.bench.timing import STOCK
from mc2.core.files import replacing

COLOURS = {GEMM: "#d9d9d9", STOCK: "#595959", SERIAL: "#969696", CHUNKED: "#e6a23c", MC2: "#1f6fb2"}


def add_ratios(variants: dict[str, dict[str, Any]]) -> None:
    """Add each variant's speed-up over stock, and its overlap efficiency: (serial - it) / (serial - GEMM)."""
    ms = {name: figures["median_ms"] for name, figures in variants.items()}
    for name, figures in variants.items():
        if name in (STOCK, SERIAL, CHUNKED, DIRECT, MC2):
            figures["speedup"] = ms[STOCK] / ms[name]
        elif name not in (GEMM, TRANSFER):  # a baseline that only this case has
            figures["mc2_speedup"] = ms[name] / ms[MC2]
        # With less than this to hide, the ratio is noise.
        if name in (STOCK, CHUNKED, DIRECT, MC2) and GEMM in ms and ms[SERIAL] > 1.1 * ms[GEMM]:
            figures["overlap_efficiency"] = (ms[SERIAL] - ms[name]) / (ms[SERIAL] - ms[GEMM])


def table(case: dict[str, Any]) -> str:
    rows = [
        (
            name,
            f"{figures['median_ms']:.2f}",
            "{:.2f}-{:.2f}".format(*figures["quartiles_ms"]),
            f"{figures['speedup']:.2f}x" if "speedup" in figures else "",
            f"{figures['overlap_efficiency']:.0%}" if "overlap_efficiency" in figures else "",
            f"{figures['peak_bytes'] / 1e6:.1f}",
            f"{figures['saved_bytes'] / 1e6:.1f}" if figures["saved_bytes"] else "",
            figures.get("path", ""),  # which older files lack
        )
        for name, figures in case["contenders"].items()
    ]
    headers = ("", "median ms", "quartiles", "speed-up", "overlap", "peak MB", "saved MB", "path")
    body = tabulate(rows, headers, disable_numparse=True, colalign=("left", *["right"] * 6, "left"))
    baselines = [
        f'mc2 runs at {figures["mc2_speedup"]:.2f}x the speed of "{name}"'
        for name, figures in case["contenders"].items()
        if "mc2_speedup" in figures
    ]
    return "\n".join([_title(case), body, *baselines])


def draw_chart(document: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    cases = document["cases"]
    figure = Figure(figsize=(9, 1.6 + 0.75 * len(cases)), layout="constrained")
    axes = figure.subplots()
    for slot, (name, colour) in enumerate(COLOURS.items()):
        bars = [
            (row + 0.17 * (slot - 2), case["contenders"][name]["median_ms"] / case["contenders"][STOCK]["median_ms"])
            for row, case in enumerate(cases)
            if {name, STOCK} <= case["contenders"].keys()
        ]
        drawn = axes.barh([place for place, _ in bars], [share for _, share in bars], 0.16, color=colour, label=name)
        if name == MC2:
            axes.bar_label(
                drawn, [f"{1 / share:.2f}\N{MULTIPLICATION SIGN}" for _, share in bars], padding=3, fontsize=8
            )
    axes.set_yticks(range(len(cases)), [_title(case).replace(": ", "\n") for case in cases], fontsize=8)
    axes.invert_yaxis()
    axes.set_xlabel("median time, as a share of stock Megatron's (shorter is faster)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(document["setup"], fontsize=10)
    figure.legend(loc="outside lower center", ncols=len(COLOURS), frameon=False)
    with replacing(path) as draft:
        figure.savefig(draft, dpi=110)


def _title(case: dict[str, Any]) -> str:
    link = f", link {case['link_bits_per_second'] / 1e9:.3g} Gbit/s" if case["link_bits_per_second"] else ""
    return f"{case['name']}: {case['shape']}{link}"
