"""Every kernel, cache format, weight format and family, against the reference back end."""

from collections.abc import Callable, Iterator
from functools import partial

from gpu import oracles, rig
from gpu.layer import RAGGED, Layer

from benchmarks.gpu_report.jobs import Job, Row, failure
from octavo.models.registry import FAMILIES
from octavo.spec.formats import Encoding
from octavo.spec.weights import WeightFormat

Cases = dict[str, Callable[[], None]]

_F32, _BF16, _F16 = Encoding.FLOAT32, Encoding.BFLOAT16, Encoding.FLOAT16
_COLUMNS = 600
_WEIGHTS = {
    "int4": WeightFormat(Encoding.INT4, 32, _BF16),
    "int4 with zero points": WeightFormat(Encoding.INT4, 128, _F16, zero_points=True),
    "int4 in act-order": WeightFormat(Encoding.INT4, 24, _F16, True, reordered=True),
    "int8": WeightFormat(Encoding.INT8, 32, _BF16),
    "fp8": WeightFormat(Encoding.E4M3, _COLUMNS, _F32),
    "int8 activations": WeightFormat(Encoding.INT8, _COLUMNS, _F32, activations=True),
    "fp8 activations": WeightFormat(Encoding.E4M3, _COLUMNS, _F32, activations=True),
    "fp8 activations, blocks": WeightFormat(Encoding.E4M3, 128, _F32, activations=True),
}
_LONG = [(300, 5, 1), (1, 70, 1), (1, 1, 1)]


def jobs(smoke: bool) -> Iterator[Job]:
    kinds = {"cache": _caches(smoke), "weights": _weights(smoke), "family": _families()}
    kinds["step"] = _steps(smoke)
    for kind, groups in kinds.items():
        for name, cases in list(groups)[: 1 if smoke else None]:
            yield Job("checks", f"{kind} {name}", partial(_run, cases))


def _run(cases: Cases) -> Iterator[Row]:
    for name, check in cases.items():
        try:
            check()
        except Exception as error:
            yield {"case": name} | failure(error)
        else:
            yield {"case": name, "passed": True}


def _caches(smoke: bool) -> Iterator[tuple[str, Cases]]:
    def check(format: str, **settings: object) -> None:
        Layer(format, processors=132, **settings).check(RAGGED[1:] if smoke else _LONG)

    for format in rig.FORMATS:
        usual = partial(check, format, size=128, group=4, dtype="bfloat16")
        odd = partial(check, format, size=80, group=3, dtype="float16", window=37)
        yield format, {"bfloat16, heads of 128": usual, "float16, heads of 80, a window": odd}


def _weights(smoke: bool) -> Iterator[tuple[str, Cases]]:
    def check(format: WeightFormat, dtype: str, tokens: int) -> None:
        device = rig.plan_for(rig.config()).device
        rounds = format.activations and {format.codes, _BF16} <= set(device.native)
        oracles.check_matrix(format, dtype, "h100", _COLUMNS, tokens, rounds)

    sizes = [("bfloat16", 3), ("float16", 40), ("bfloat16", 200), ("bfloat16", 300)]
    for name, format in _WEIGHTS.items():
        some = sizes[: 1 if smoke else None]
        yield name, {f"{dtype}, {n} tokens": partial(check, format, dtype, n) for dtype, n in some}


def _families() -> Iterator[tuple[str, Cases]]:
    def check(family: str) -> None:
        settings = {"head_dim": 20, "num_hidden_layers": 2, "sliding_window": 5}
        raw = rig.config(family) if family == "gpt2" else rig.config(family, **settings)
        oracles.check_model(rig.plan_for(raw), 1e-4)

    for family in (name for name, each in FAMILIES.items() if each.architecture):
        yield family, {"float32": partial(check, family)}


def _steps(smoke: bool) -> Iterator[tuple[str, Cases]]:
    def graphs() -> None:
        plan = rig.plan_for(rig.config("qwen3", num_hidden_layers=2))
        backend = rig.start(plan)
        if not (backend.graphs and backend.overlaps):
            raise RuntimeError("start-up turned graphs or overlapped steps off")
        oracles.check_steps(plan, backend, [*_LONG, (0, 1), (2,) * 8, (1,) * 8])

    draws = partial(oracles.check_sampling, *((211, 4) if smoke else (50257, 48)))
    penalties = partial(oracles.check_running_ahead, 0, 2 if smoke else 100)
    yield "sampling", {"random settings": draws, "penalties on carried tokens": penalties}
    yield "graphs", {"decodes and prefills": graphs}
