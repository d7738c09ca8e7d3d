"""The results as Markdown."""

import statistics

from contest.limits import Peaks
from contest.results import Entry, Race, Results

Races = dict[str, Race]
Row = dict[str, str]

_SPEED = """\
Times are seconds: the median of the rounds, and their range. The lead is over the fastest peer, in
bold, and is taken within each round. A peer far behind that one ran one round, or was stopped:
"over". ik_llama.cpp is left out, as no registry has it.

The limit is prefill's FLOPs at the machine's peak, plus each decode step's bytes at its bandwidth
(or its FLOPs where they take longer). It counts Octavo's cache and one token a step, so speculation
can pass it. The share is Octavo's."""
_QUALITY = """\
With quantized weights, no engine quantizes its cache. The limit counts 4.5 or 8.5 bits for every
weight, though heads may be wider. KL is from Transformers in float32, in nats, on the first 1,024
tokens of `octavo eval`'s text. Each engine ran SmolLM2-135M-Instruct for it, with the settings that
were timed, so its rounding of activations counts."""


def table(results: Results) -> str:
    races, (plain, quantized) = results.races, results.by_weights()
    versions = {each.version: None for race in races.values() for each in race.entries}
    parts = [
        f"{results.machine}. {_rates(races)}",
        _markdown(_speeds(plain)),
        _markdown(_speeds(quantized)),
        _markdown(_qualities(quantized)),
        _markdown(_variants(races)),
        _SPEED,
        _QUALITY if quantized else "",
        _markdown(_settings(races)),
        f"{_models(races)}\nVersions: {', '.join(versions)}.",
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def _markdown(rows: list[Row]) -> str:
    if not rows:
        return ""
    head, *body = (f"| {' | '.join(cells)} |" for cells in [rows[0], *map(dict.values, rows)])
    return "\n".join([head, "|---" * len(rows[0]) + "|", *body])


def _speeds(races: Races) -> list[Row]:
    engines = {each.name: "" for race in races.values() for each in race.rivals()}
    return [
        {"workload": f"`{name}`", "requests × (in + out)": str(race.size)}  # noqa: RUF001
        | engines
        | {each.name: _seconds(race, each) for each in race.rivals()}
        | {"lead": _ratio(race, race.best_peer()), "share of limit": _share(race.entries[0])}
        for name, race in races.items()
    ]


def _qualities(races: Races) -> list[Row]:
    rows = {
        (race.model, race.quantization, entry.name): {
            "model": race.model.rpartition("/")[2],
            "weights": f"`{race.quantization}`",
            "engine": entry.name,
            "MiB": f"{entry.quality.bytes / 2**20:,.0f}",
            "MiB of the 135M": f"{entry.quality.small_bytes / 2**20:.1f}",
            "KL of the 135M": f"{entry.quality.kl:#.2g}",
        }
        for race in races.values()
        for entry in race.entries
        if entry.quality
    }
    return list(rows.values())


def _variants(races: Races) -> list[Row]:
    return [
        {
            "variant": entry.name,
            "workload": f"`{name}`",
            "seconds": _seconds(race, entry),
            "time over Octavo's": _ratio(race, entry),
            "share of its own limit": _share(entry),
        }
        for name, race in races.items()
        for entry in race.entries[1:]
        if not entry.is_peer
    ]


def _settings(races: Races) -> list[Row]:
    used: dict[str, dict[str, list[str]]] = {}
    for name, race in races.items():
        for entry in race.rivals():
            text = ", ".join(f"{key} {value}".lower() for key, value in entry.settings.items())
            used.setdefault(entry.name, {}).setdefault(text, []).append(f"`{name}`")
    return [
        {"engine": engine, "settings": text, "workloads": ", ".join(names)}
        for engine, choices in used.items()
        for text, names in choices.items()
    ]


def _models(races: Races) -> str:
    used: dict[str, list[str]] = {}
    for name, race in races.items():
        used.setdefault(race.model.rpartition("/")[2], []).append(f"`{name}`")
    uses = (f"{model} in {', '.join(names)}" for model, names in used.items())
    return f"Models: {'; '.join(uses)}."


def _rates(races: Races) -> str:
    peaks = [
        (*Peaks.of(race.rates), Peaks.of(race.rates, quantized=True).products)
        for race in races.values()
    ]
    read, products, attention, quantized = (
        _spread([rate / 1e9 for rate in rates], 0) for rates in zip(*peaks, strict=True)
    )
    return (
        f"Measured beside the workloads: {read} GB/s of reading, and peaks of {products} GFLOP/s "
        f"for matmuls, {quantized} for quantized ones and {attention} for attention."
    )


def _seconds(race: Race, entry: Entry) -> str:
    if entry.over:
        return f"over {entry.over:.1f}"
    if not entry.seconds:
        return "failed" if entry.failed else "did not finish"
    text = _spread(entry.seconds, 2 if entry.median < 10 else 1, bold=entry is race.best_peer())
    if entry.failed:
        return f"{text}, then failed"
    return f"{text} (one round)" if len(entry.seconds) == 1 < len(race.entries[0].seconds) else text


def _ratio(race: Race, entry: Entry | None) -> str:
    ratios = race.ratios(entry) if entry else []
    return _spread(ratios, 2) if ratios else ""


def _share(entry: Entry) -> str:
    return f"{entry.limit / entry.median:.0%}" if entry.seconds else ""


def _spread(values: list[float], digits: int, bold: bool = False) -> str:
    middle, low, high = (f"{f(values):.{digits}f}" for f in (statistics.median, min, max))
    middle = f"**{middle}**" if bold else middle
    return middle if low == high else f"{middle} ({low} to {high})"
