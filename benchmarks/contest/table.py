"""The results as Markdown."""

import statistics

from contest.limits import Peaks
from contest.results import Entry, Race, Results

_LEGEND = """\
Times are medians with their range. A contestant's time over Octavo's is taken within each round.
The limit is prefill's FLOPs at the machine's peak, plus each decode step's bytes at its bandwidth
(or its FLOPs where they take longer), for an 8-bit cache and 16-bit weights or a variant's own.
It allows one token a step, so speculation can pass it.
The fastest peer is in bold. A peer that was far behind it ran one round, or was cut off."""


def table(results: Results) -> str:
    lines = [f"{results.machine}. {_rates(results)}", ""]
    lines += ["| workload | engine | seconds | over Octavo | share of limit | settings |"]
    lines += ["|---" * 6 + "|"]
    for name, race in results.races.items():
        for index, entry in enumerate(race.entries):
            cells = [
                "" if index else f"`{name}`, {race.size}",
                f"**{entry.name}**" if entry is race.best_peer() else entry.name,
                *_figures(race, entry),
                ", ".join(f"{key} {value}".lower() for key, value in entry.settings.items()),
            ]
            lines.append(f"| {' | '.join(cells)} |")
    versions = {each.version: None for race in results.races.values() for each in race.entries}
    return "\n".join([*lines, "", _LEGEND, f"Versions: {', '.join(versions)}.", ""])


def _rates(results: Results) -> str:
    peaks = [Peaks.of(race.rates) for race in results.races.values()]
    read, products, attention = (
        _spread([rate / 1e9 for rate in rates], 0) for rates in zip(*peaks, strict=True)
    )
    return (
        f"Measured beside the workloads: {read} GB/s of reading, and peaks of {products} GFLOP/s "
        f"for matmuls and {attention} for attention."
    )


def _figures(race: Race, entry: Entry) -> tuple[str, str, str]:
    octavo = race.entries[0]
    if entry.over and octavo.seconds:
        ratio, share = entry.over / octavo.seconds[0], entry.limit / entry.over
        return f"over {entry.over:.1f}", f"over {ratio:.2f}", f"under {share:.0%}"
    if not entry.seconds:
        return "failed" if entry.failed else "did not finish", "", ""
    seconds = _spread(entry.seconds, 2)
    if entry.failed:
        seconds += ", then failed"
    elif len(entry.seconds) == 1 < len(octavo.seconds):
        seconds += " (one round)"
    ratios = race.ratios(entry)
    ratio = _spread(ratios, 2) if ratios and entry is not octavo else ""
    return seconds, ratio, f"{entry.limit / entry.median:.0%}"


def _spread(values: list[float], digits: int) -> str:
    middle, low, high = (f"{f(values):.{digits}f}" for f in (statistics.median, min, max))
    return middle if low == high else f"{middle} ({low} to {high})"
