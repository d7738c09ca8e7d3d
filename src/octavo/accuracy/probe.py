"""Measures what the cache's format does to each layer, and warns of damage."""

import random
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from octavo.checkpoint.source import Source
from octavo.console import log
from octavo.planning.formats import cache_format
from octavo.spec.batch import Backend
from octavo.spec.files import read_text
from octavo.spec.flags import dashed
from octavo.spec.formats import Encoding, LayerFormat, cache_sides, name_layers
from octavo.spec.options import EngineOptions
from octavo.spec.plan import Plan

if TYPE_CHECKING:
    from octavo.accuracy.damage import Attention, Damage

# Common words, so that each is one token.
_TEXT = (
    "The printer took a large sheet of paper and turned it into eight leaves. People could carry "
    "such a book in one hand, and read it on the road."
)

# Errors in attention's output that count as damage. In healthy models the worst layer has about
# 0.02 with int8, 0.1 with e4m3, and 0.25 with e5m2 or int4.
_MOST_ERROR = {Encoding.E5M2: 0.5, Encoding.INT4: 0.5}
_MOST_ERROR |= dict.fromkeys((Encoding.E4M3, Encoding.E4M3FNUZ, Encoding.SCALED_E4M3), 0.3)
_MOST_ERROR_OTHERWISE = 0.1
_MOST_CLIPPED = 0.1


def check_cache(options: EngineOptions, source: Source, plan: Plan, backend: Backend) -> None:
    formats = plan.kv_format.layers
    quantized = [i for i in plan.config.specs if min(each.bits for each in formats[i]) < 16]
    if not quantized or options.load_format == "dummy":
        return
    from octavo.accuracy.damage import watch

    tokens = _tokens(options, source, plan.config.vocab_size)
    layers = watch(plan, backend, tokens[: plan.max_model_len])
    found = {index: layers[index].damage(plan) for index in quantized if layers[index].finite}
    if not found:
        return
    if wrecked := {i: each for i, each in found.items() if _harmful(each, formats[i])}:
        _warn(wrecked, plan, _fix(options, plan, layers, set(wrecked)))
    else:
        worst = max(found, key=lambda index: found[index].error)
        log.info(
            "Checked the cache: attention is off by at most %.1f%% (layer %d); %.1f%% is clipped",
            100 * found[worst].error,
            worst,
            100 * max(each.clipped for each in found.values()),
        )


def _tokens(options: EngineOptions, source: Source, vocab_size: int) -> list[int]:
    """Looks the text's words up in the vocabulary: loading a tokenizer would double the check's
    time. Without one, any common tokens do, because outliers come from the weights."""
    source = source.of_tokenizer(options)
    path = None if options.skip_tokenizer_init else source.find("tokenizer.json")
    pieces = re.findall(r" ?\w+|\S", _TEXT)
    words = "|".join(re.escape(piece.strip()) for piece in pieces)
    # Vocabularies spell a leading space in one of two ways.
    entries = re.findall(
        rf'"(?<!\\")([Ġ▁]?)({words})": ?(\d{{1,9}})\b', read_text(path) if path else ""
    )
    known = {" " * len(space) + word: int(token) for space, word, token in entries}
    tokens = [known[piece] for piece in pieces if known.get(piece, vocab_size) < vocab_size]
    if 2 * len(tokens) > len(pieces):
        return tokens
    return random.Random(0).choices(range(min(vocab_size, 2000)), k=len(pieces))


def _harmful(damage: "Damage", format: LayerFormat) -> bool:
    most = max(_MOST_ERROR.get(each, _MOST_ERROR_OTHERWISE) for each in format)
    return not (damage.error <= most and damage.clipped <= _MOST_CLIPPED)


def _warn(wrecked: dict[int, "Damage"], plan: Plan, fix: str) -> None:
    formats = dict.fromkeys(str(plan.kv_format.layers[index]) for index in wrecked)
    error, clipped = (max(each) for each in zip(*wrecked.values(), strict=True))
    log.warning(
        "The %s cache damages %s: attention is off by up to %.0f%%%s. %s `octavo eval` measures "
        "the cost, and `octavo calibrate` finds a profile.",
        " and ".join(formats),
        name_layers(wrecked),
        100 * error,
        f", and {clipped:.0%} of the keys or values is clipped" * (clipped >= 0.01),
        fix,
    )


def _fix(
    options: EngineOptions, plan: Plan, layers: dict[int, "Attention"], wrecked: set[int]
) -> str:
    """The first setting under which no layer is damaged, by its new format's limit or its old."""
    before = plan.kv_format.layers
    for change in _settings(options, wrecked):
        changed = replace(options, kv_cache_profile=None, **change)
        format = cache_format(changed, plan.config, plan.dtype, plan.device).format
        other = replace(plan, kv_format=format)
        touched = [*wrecked, *(i for i in layers if format.layers[i] != before[i])]
        damages = ((i, layers[i].damage(other)) for i in dict.fromkeys(touched) if layers[i].finite)
        if not any(_harmful(d, format.layers[i]) or _harmful(d, before[i]) for i, d in damages):
            ((name, value),) = change.items()
            words = value if isinstance(value, str) else " ".join(map(str, value))
            instead = " in place of the profile" * bool(options.kv_cache_profile)
            return f"This works{instead}: {dashed(name)} {words}."
    return "Pass --kv-cache-dtype float32."


def _settings(options: EngineOptions, wrecked: set[int]) -> Iterator[dict[str, Any]]:
    """Roughly from the smallest cache to the largest."""
    yield {"kv_cache_dtype": "int8"}
    values = "int8"
    if not options.kv_cache_profile:
        yield {
            "kv_cache_dtype_skip_layers": (*options.kv_cache_dtype_skip_layers, *sorted(wrecked))
        }
        _, values = cache_sides(options.kv_cache_dtype)
    # float16 has three more significant bits than bfloat16, which a large key needs.
    for name in (f"k=float16,v={values}", "float16", f"k=float32,v={values}"):
        yield {"kv_cache_dtype": name}
