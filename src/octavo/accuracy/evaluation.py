"""What each cache format costs: as data for scripts, and as a table for people."""

import math
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from octavo.accuracy.scoring import Baseline, Scorer, Scores, Subject
from octavo.accuracy.texts import SHORTEST_RECALL
from octavo.checkpoint.identity import check_profile
from octavo.console import progress
from octavo.planning.formats import cache_format
from octavo.planning.suggestions import at_any_length
from octavo.spec.formats import KVFormat
from octavo.spec.plan import format_bytes

USUAL: tuple[str, ...] = ("auto", "int8", "fp8_per_token_head", "fp8", "fp8_e4m3", "fp8_e5m2")
USUAL += ("k=int8,v=int4", "int4")

_BINS = 16  # of positions


class _Setting(NamedTuple):
    label: str
    change: dict[str, Any]  # of the options


def evaluate(subject: Subject, names: Sequence[str], skipped: Sequence[Any]) -> dict[str, Any]:
    """Compares the named formats, and the options' profile, with an unquantized cache. Weights
    that are quantized at load are compared with the checkpoint's own."""
    options, config, _ = subject.inputs
    settings, plain = _settings(subject, names, skipped), subject.unquantized
    asked = None if config.quantization else options.quantization
    for format in settings:  # what cannot work is refused before anything loads
        subject.plan(format, asked)
    width = -(-max(map(len, subject.windows)) // _BINS)
    bins = subject.positions // width
    rows = []

    def add(scorer: Scorer, scores: Scores, quantization: str | None) -> None:
        setting = settings[scorer.plan.kv_format]
        prose, recall = scores.split(len(bins))
        rows.append(
            _memory(subject, scorer, setting, quantization)
            | _accuracy(prose, bins)
            | _recall(recall)
            | {
                "error_by_layer": [
                    _number(each.damage(scorer.plan).error) for each in layers.values()
                ]
            }
        )

    def compare(scorer: Scorer, formats: list[KVFormat], advance: Callable[[int], None]) -> None:
        for format in formats:
            scorer.use(format)
            add(scorer, baseline.compare(scorer.rows(advance)), asked)

    work = subject.work * len(settings)
    with tempfile.TemporaryFile() as file:
        with subject.loaded(None) as scorer:
            check_profile(options, replace(scorer.plan, config=config), subject.source)
            with progress("Measuring", subject.work if asked else work) as advance:
                scorer.use(plain)
                layers = scorer.watch()
                baseline = Baseline(file, scorer.rows(advance))
                add(scorer, baseline.scores, None)
                compare(scorer, [] if asked else list(settings)[1:], advance)
        if asked:
            with subject.loaded(asked) as scorer, progress("Measuring", work) as advance:
                compare(scorer, list(settings), advance)
    return {
        "model": options.model,
        "dtype": subject.dtype.value,
        "tokens": len(subject.positions),
        "windows": len(subject.windows),
        "window_length": max(map(len, subject.windows)),
        "recall_tokens": sum(len(tokens) - 1 - repeat for tokens, repeat in subject.recalls),
        "positions": [width * each for each in range(bins.max() + 1)],
        "formats": rows,
    }


def _settings(
    subject: Subject, names: Sequence[str], skipped: Sequence[Any]
) -> dict[KVFormat, _Setting]:
    """The unquantized cache first. Of two names for one format, the first stays."""
    options, config, device = subject.inputs
    changes: list[dict[str, Any]] = [{"kv_cache_dtype": subject.dtype.value}]
    changes += ({"kv_cache_dtype": n, "kv_cache_dtype_skip_layers": skipped} for n in names)
    changes = [each | {"kv_cache_profile": None} for each in changes]
    settings: dict[KVFormat, _Setting] = {}
    for change in changes:
        format = cache_format(replace(options, **change), config, subject.dtype, device).format
        settings.setdefault(format, _Setting(str(format), change))
    if options.kv_cache_profile and config.cache_profile:
        format = cache_format(options, config, subject.dtype, device).format
        settings.setdefault(format, _Setting(options.kv_cache_profile, {}))
    return settings


def _memory(
    subject: Subject, scorer: Scorer, setting: _Setting, quantization: str | None
) -> dict[str, Any]:
    plan = scorer.plan
    lasting = sum(not group.fine for group in plan.groups)
    served = at_any_length(subject.inputs, **setting.change, quantization=quantization)
    return {
        "kv_cache_dtype": setting.label,
        "quantization": plan.config.quantization and plan.config.quantization.method,
        "weights_bytes": plan.weights_bytes,
        "bits": plan.kv_format.bits(plan.config.specs),
        "bytes_per_token": plan.block_bytes * lasting // plan.block_size,
        "planned_bits": served.kv_bits if served else None,
        "kv_cache_tokens": served.cache_tokens if served else 0,
    }


@np.errstate(all="ignore")
def _accuracy(scores: Scores, bins: np.ndarray) -> dict[str, Any]:
    kl = scores.kl
    return {
        **_mean("kl", kl),
        "top1_agreement": float(scores.agrees.mean()),
        "perplexity": _number(np.exp(-scores.logprob.mean())),
        "kl_by_position": [_number(each) for each in np.bincount(bins, kl) / np.bincount(bins)],
    }


def _recall(scores: Scores) -> dict[str, Any]:
    if not len(scores.kl):
        return dict.fromkeys(("recall_kl", "recall_kl_standard_error", "recall_accuracy"))
    return _mean("recall_kl", scores.kl) | {"recall_accuracy": float(scores.right.mean())}


@np.errstate(all="ignore")
def _mean(key: str, kl: np.ndarray) -> dict[str, Any]:
    error = kl.std() / math.sqrt(max(len(kl) - 1, 1))
    return {key: _number(kl.mean()), f"{key}_standard_error": _number(error)}


def _number(value: float) -> float | None:
    """JSON has no NaN."""
    return float(value) if math.isfinite(value) else None


def render(result: dict[str, Any], text: str) -> str:
    rows, windows = result["formats"], result["windows"]
    tasks = {"prose KL": "kl"} | ({"recall KL": "recall_kl"} if result["recall_tokens"] else {})
    table = [["cache", "bits", "bytes/token", "tokens that fit", *tasks, "top-1", "perplexity"]]
    for row in rows:
        perplexity = row["perplexity"]
        table.append(
            [
                row["kv_cache_dtype"],
                f"{row['bits']:.2f}",
                f"{row['bytes_per_token']:,}",
                f"{row['kv_cache_tokens']:,}",
                *("baseline" if row is rows[0] else _distance(row, key) for key in tasks.values()),
                f"{row['top1_agreement']:.1%}",
                "not finite" if perplexity is None else f"{perplexity:,.3f}",
            ]
        )
    named = 1  # columns of names, which stand to the left
    if rows[0]["quantization"] != rows[-1]["quantization"]:
        named = 2
        weights = (
            f"{row['quantization'] or result['dtype']}, {format_bytes(row['weights_bytes'])}"
            for row in rows
        )
        table = [[first, *rest] for first, rest in zip(["weights", *weights], table, strict=True)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = (
        "  ".join(
            cell.ljust(widths[at]) if at < named else cell.rjust(widths[at])
            for at, cell in enumerate(line)
        )
        for line in table
    )
    return "\n".join(
        [
            f"{result['model']} on {text}: {result['tokens']:,} tokens in {windows:,} "
            f"window{'s' * (windows > 1)} of up to {result['window_length']:,}",
            "",
            *lines,
            "",
            "KL is from the baseline, in millionths of a nat a token, with its standard error.",
            _about_recall(result["recall_tokens"], rows[0]["recall_accuracy"]),
        ]
    )


def _distance(row: dict[str, Any], key: str) -> str:
    kl, error = row[key], row[f"{key}_standard_error"]
    return "not finite" if kl is None else f"{1e6 * kl:,.0f} +- {1e6 * error:,.0f}"


def _about_recall(tokens: int, accuracy: float | None) -> str:
    if not tokens:
        return f"Recall of far tokens needs a text and windows of {SHORTEST_RECALL} tokens or more."
    return (
        f"Recall is on {tokens:,} shuffled tokens that come again far later. The baseline predicts "
        f"{accuracy:.0%} of them."
    )
