"""The results as a chart, with a panel for each workload. Full height is the machine's limit."""

import statistics
from pathlib import Path

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import PercentFormatter

from contest.results import Entry, Race, Results

_COLOURS = {
    "Octavo": "#0f62ad",
    "vLLM": "#e3a23b",
    "OpenVINO GenAI": "#9b87bd",
    "llama.cpp": "#76aa8b",
}
_INK, _FAINT = "#24292f", "#6e7781"
_STYLE = {"font.size": 9, "text.color": _INK, "ytick.color": _FAINT, "svg.hashsalt": "octavo"}


def draw(results: Results, path: Path) -> None:
    """Shows Octavo and its peers. Variants are in the table alone."""
    races = {name: race for name, race in results.races.items() if race.best_peer()}
    if not races:
        return
    with rc_context(_STYLE):
        figure = Figure((max(1.7 * len(races), 6), 3.3), layout="constrained")
        panels = figure.subplots(1, len(races), sharey=True, squeeze=False)[0]
        for axes, (name, race) in zip(panels, races.items(), strict=True):
            _panel(axes, name, race)
        panels[0].set_ylim(0, max(1.0, panels[0].get_ylim()[1]))
        panels[0].set_ylabel("speed over the machine's limit", color=_FAINT)
        panels[0].yaxis.set_major_formatter(PercentFormatter(1))
        names = {entry.name for race in races.values() for entry in race.entries}
        keys = [Patch(color=colour, label=n) for n, colour in _COLOURS.items() if n in names]
        figure.legend(handles=keys, loc="outside upper center", ncols=len(keys), frameon=False)
        note = f"Labels are median seconds, and lines the range. {results.machine}."
        figure.supxlabel(note, color=_FAINT, size=8)
        figure.savefig(path, dpi=150, metadata={"Date": None} if path.suffix == ".svg" else None)


def _panel(axes: Axes, name: str, race: Race) -> None:
    entries = [each for each in race.entries if each.name in _COLOURS]
    for place, entry in enumerate(entries):
        _bar(axes, place, entry)
    if ratios := race.ratios(race.best_peer()):
        name += f"\n{statistics.median(ratios):.2f}× the best peer"  # noqa: RUF001
    axes.set_title(name, size=9)
    axes.set_xlabel(str(race.size), color=_FAINT)
    axes.set(xticks=[], xlim=(-0.7, len(entries) - 0.3), axisbelow=True)
    axes.tick_params(length=0)
    axes.margins(y=0.1)
    axes.grid(axis="y", color="#e8eaed")
    axes.spines[:].set_visible(False)


def _bar(axes: Axes, place: int, entry: Entry) -> None:
    colour = _COLOURS[entry.name]
    if entry.seconds:
        top, label = entry.limit / min(entry.seconds), _short(entry.median)
        axes.bar(place, entry.limit / entry.median, 0.82, color=colour)
        axes.vlines(place, entry.limit / max(entry.seconds), top, color=_INK, linewidth=1)
    elif entry.over:
        top, label = entry.limit / entry.over, f">{_short(entry.over)}"
        axes.bar(place, top, 0.82, fill=False, edgecolor=colour, hatch="////")
    else:
        top, label = 0, "failed" if entry.failed else ""
    axes.annotate(label, (place, top), (0, 3), textcoords="offset points", ha="center", size=8)


def _short(seconds: float) -> str:
    return f"{seconds:.1f}" if seconds < 20 else f"{seconds:.0f}"
