"""The results as a chart, with a panel for each workload. Full height is the machine's limit."""

import statistics
from pathlib import Path

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, PercentFormatter

from contest.results import Entry, Race, Results

_COLOURS = {
    "Octavo": "#0f62ad",
    "vLLM": "#e3a23b",
    "OpenVINO GenAI": "#9b87bd",
    "llama.cpp": "#76aa8b",
}
_COLUMNS = 6
_INK, _FAINT = "#24292f", "#6e7781"
_STYLE = {"font.size": 9, "text.color": _INK, "ytick.color": _FAINT, "svg.hashsalt": "octavo"}


def draw(results: Results, path: Path) -> None:
    """Shows Octavo and its peers. Variants are in the table alone."""
    rows = [row for races in results.by_weights() for row in _rows(races)]
    if not rows:
        return
    with rc_context(_STYLE):
        size = max(1.65 * max(map(len, rows)) + 0.6, 7), 2.4 * len(rows) + 0.7
        figure = Figure(size, layout="constrained")
        for strip, row in zip(figure.subfigures(len(rows), squeeze=False).flat, rows, strict=True):
            panels = strip.subplots(1, len(row), squeeze=False)[0]
            for axes, (name, race) in zip(panels, row, strict=True):
                _panel(axes, name, race, first=axes is panels[0])
        names = {entry.name for row in rows for _, race in row for entry in race.entries}
        keys = [Patch(color=colour, label=n) for n, colour in _COLOURS.items() if n in names]
        figure.legend(handles=keys, loc="outside upper center", ncols=len(keys), frameon=False)
        note = "Labels are median seconds, and lines the range."
        if any(entry.quality for row in rows for _, race in row for entry in race.entries):
            note += " MiB is of the model's weights; KL is of SmolLM2-135M's, in nats."
        figure.supxlabel(f"{note}\n{results.machine}.", color=_FAINT, size=8)
        figure.savefig(path, dpi=150, metadata={"Date": None} if path.suffix == ".svg" else None)


def _rows(races: dict[str, Race]) -> list[list[tuple[str, Race]]]:
    """The races that a peer finished, in as few and as even rows as can be."""
    shown = [(name, race) for name, race in races.items() if race.best_peer()]
    shown.sort(key=lambda each: _passes_limit(each[1]))  # a row's scale stands at its left
    count = -(-len(shown) // _COLUMNS)
    return [shown[len(shown) * n // count : len(shown) * (n + 1) // count] for n in range(count)]


def _panel(axes: Axes, name: str, race: Race, first: bool) -> None:
    entries = race.rivals()
    for place, entry in enumerate(entries):
        _bar(axes, place, entry)
    axes.set_title(f"{name}\n{_lead(race)}", size=9)
    axes.set_xlabel(str(race.size), color=_FAINT)
    axes.set(xticks=[], xlim=(-0.6, len(entries) - 0.4), axisbelow=True)
    if measured := {place: each.quality for place, each in enumerate(entries) if each.quality}:
        labels = [f"{each.bytes / 2**20:.0f}\n{each.kl:#.2g}" for each in measured.values()]
        axes.set_xticks(list(measured), labels, size=6.5)
        if first:
            corner = {"xycoords": "axes fraction", "textcoords": "offset points"}
            axes.annotate("MiB\nKL", (0, 0), (-3.5, -3.5), **corner, ha="right", va="top", size=6.5)
    axes.set_ylim(0, 1.1 * max(1, axes.dataLim.y1))
    axes.yaxis.set_major_formatter(PercentFormatter(1, 0))
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2.5, 5], prune="lower"))
    axes.tick_params(length=0, labelleft=first or _passes_limit(race))
    if first:
        axes.set_ylabel("speed over the limit", color=_FAINT)
    axes.grid(axis="y", color="#e8eaed")
    axes.spines[:].set_visible(False)


def _passes_limit(race: Race) -> bool:
    """Speculation can, and then the panel has a scale of its own."""
    return any(each.limit > seconds for each in race.rivals() for seconds in each.seconds)


def _lead(race: Race) -> str:
    ratios = race.ratios(race.best_peer())
    return f"{statistics.median(ratios):.2f}× the best peer" if ratios else ""  # noqa: RUF001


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
