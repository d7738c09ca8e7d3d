"""Draws memory against error for each cache format, from the output of `octavo eval --json`.

octavo eval MODEL --json | python benchmarks/formats.py docs/formats.svg
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator, StrMethodFormatter

_INTEGERS, _FLOATS, _INK, _FAINT = "#0f62ad", "#c77d12", "#24292f", "#6e7781"
_STYLE = {
    "font.size": 9,
    "font.family": "sans-serif",
    "text.color": _INK,
    "svg.fonttype": "none",
    "svg.hashsalt": "octavo",
} | dict.fromkeys(("axes.labelcolor", "xtick.color", "ytick.color"), _FAINT)


def draw(result: dict[str, Any], path: Path) -> None:
    _, *rows = result["formats"]
    with rc_context(_STYLE):
        figure = Figure((8, 3.3), layout="constrained")
        prose, recall = figure.subplots(1, 2, sharey=True)
        _panel(prose, "Prose", rows, "kl")
        _panel(recall, "Recall of far tokens", rows, "recall_kl")
        prose.set_ylabel("KL, in millionths of a nat")
        model = result["model"].rpartition("/")[2]
        note = f"{model}, against a {result['dtype']} cache. Down and to the left is better."
        figure.supxlabel(note, color=_FAINT, size=8)
        figure.savefig(path, dpi=150, metadata={"Date": None} if path.suffix == ".svg" else None)


def _panel(axes: Axes, title: str, rows: list[dict[str, Any]], key: str) -> None:
    for row in rows:
        name, point = row["kv_cache_dtype"], (row["planned_bits"], 1e6 * row[key])
        colour, usual = _INTEGERS if "int" in name else _FLOATS, name in ("int4", "int8")
        axes.plot(*point, "o", color=colour)
        style = {"color": colour, "va": "center", "weight": "bold" if usual else "normal"}
        offset, side = (
            (-7, "right") if row["bits"] == 8 else (7, "left")
        )  # clear of the scaled ones
        axes.annotate(name, point, (offset, 0), textcoords="offset points", ha=side, **style)
    axes.set(yscale="log", xlim=(4, 11.2), xticks=range(4, 12), axisbelow=True)
    axes.set_title(title, size=10)
    axes.set_xlabel("bits a value, everything counted")
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axes.yaxis.set_minor_locator(NullLocator())
    axes.tick_params(length=0)
    axes.margins(y=0.1)
    axes.grid(color="#e8eaed")
    axes.spines[:].set_visible(False)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output", type=Path, help="an .svg or .png file")
    output = parser.parse_args().output
    draw(json.load(sys.stdin), output)
