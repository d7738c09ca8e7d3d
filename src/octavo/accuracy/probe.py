"""Runs a fixed text at start-up: for the statistics of keys, and to warn of a format's damage."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from octavo.accuracy import passage
from octavo.checkpoint.source import Source
from octavo.console import log
from octavo.planning.formats import cache_format
from octavo.spec.batch import Backend
from octavo.spec.flags import dashed
from octavo.spec.formats import Encoding, LayerFormat, cache_sides, name_layers
from octavo.spec.options import EngineOptions
from octavo.spec.plan import Plan

if TYPE_CHECKING:  # these import NumPy
    from octavo.accuracy.damage import Attention, Damage
    from octavo.accuracy.watching import Heads

_QUERIES = 32  # the last ones, whose attention is checked

# Errors in attention's output that count as damage. In healthy models the worst layer has about
# 0.02 with int8, 0.1 with e4m3, and 0.25 with e5m2 or int4.
_MOST_ERROR = {Encoding.E5M2: 0.5, Encoding.INT4: 0.5}
_MOST_ERROR |= dict.fromkeys((Encoding.E4M3, Encoding.E4M3FNUZ, Encoding.SCALED_E4M3), 0.3)
_MOST_ERROR_OTHERWISE = 0.1
_MOST_CLIPPED = 0.1


class Probe:
    """The text runs at most once. Its heads serve both purposes."""

    def __init__(self, options: EngineOptions, source: Source) -> None:
        self._options, self._source = options, source
        self._heads: Heads = {}

    def allocate(
        self, plan: Plan, backend: Backend, target: tuple[Plan, Backend] | None = None
    ) -> Plan:
        """Makes the plan's cache, with the statistics that it needs. A draft has a `target`."""
        if any(map(plan.centres, plan.config.specs)):
            from octavo.accuracy.statistics import key_statistics
            from octavo.accuracy.watching import hidden_states, watch_unquantized

            tokens, inputs = self._tokens(plan), b""
            if target and plan.encodes:  # an MTP head takes a token with the hidden state before it
                tokens = tokens[: target[0].max_model_len]
                tokens, inputs = tokens[1:], hidden_states(*target, tokens[:-1])
            self._heads = watch_unquantized(plan, backend, tokens, inputs)
            plan = replace(plan, key_statistics=key_statistics(plan.config, self._heads))
        backend.allocate(plan)
        return plan

    def check(self, plan: Plan, backend: Backend) -> None:
        formats = plan.kv_format.layers
        quantized = [i for i in plan.config.specs if min(each.bits for each in formats[i]) < 16]
        if not quantized or self._options.dummy_weights:
            return
        from octavo.accuracy.damage import attentions
        from octavo.accuracy.statistics import key_statistics
        from octavo.accuracy.watching import watch

        if not (heads := self._heads):
            far = any(formats[index].fine for index in quantized)
            length = min(passage.TOKENS if far else _QUERIES, plan.max_model_len)
            heads = watch(plan, backend, self._tokens(plan)[:length])
        layers = attentions(plan.config, heads, _QUERIES)
        found = {index: layers[index].damage(plan) for index in quantized if layers[index].finite}
        if wrecked := {i: each for i, each in found.items() if _harmful(each, formats[i])}:
            centred = replace(plan, key_statistics=key_statistics(plan.config, heads))
            _warn(wrecked, plan, _fix(self._options, centred, layers, set(wrecked)))
        elif found:
            worst = max(found, key=lambda index: found[index].error)
            log.info(
                "Checked the cache: attention is off by at most %.1f%% (layer %d); %.1f%% is "
                "clipped",
                100 * found[worst].error,
                worst,
                100 * max(each.clipped for each in found.values()),
            )

    def _tokens(self, plan: Plan) -> list[int]:
        return passage.tokens(self._options, self._source, plan.config)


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
