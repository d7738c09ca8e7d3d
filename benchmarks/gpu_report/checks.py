"""Every kernel, cache format, weight format and family, against the reference back end."""

from collections.abc import Callable, Iterator
from functools import partial

from gpu import oracles, rig
from gpu.layer import RAGGED, Layer

from benchmarks.gpu_report.jobs import Job, Row, failure
from octavo.models.registry import FAMILIES
from octavo.spec.formats import Encoding
from octavo.spec.ops import Rope
from octavo.spec.weights import WeightFormat

Cases = dict[str, Callable[[], None]]

_F32, _BF16, _F16 = Encoding.FLOAT32, Encoding.BFLOAT16, Encoding.FLOAT16
_COLUMNS = 600
_WEIGHTS = {
    "int4": WeightFormat(Encoding.INT4, 32, _BF16),
    "int4 with zero points": WeightFormat(Encoding.INT4, 128, _F16, zero_points=True),
    "int4 in act-order": WeightFormat(Encoding.INT4, 24, _F16, True, reordered=True),
    "int8": WeightFormat(Encoding.INT8, 32, _BF16),
    "mxfp4": WeightFormat(Encoding.E2M1, 32, _BF16),
    "nvfp4": WeightFormat(Encoding.E2M1, 16, Encoding.E4M3),
    "fp8": WeightFormat(Encoding.E4M3, _COLUMNS, _F32),
    "int8 activations": WeightFormat(Encoding.INT8, _COLUMNS, _F32, activations=True),
    "fp8 activations": WeightFormat(Encoding.E4M3, _COLUMNS, _F32, activations=True),
    "fp8 activations, blocks": WeightFormat(Encoding.E4M3, 128, _F32, activations=True),
}
_SMALL = {"head_dim": 20, "num_hidden_layers": 2, "sliding_window": 5}
_SMALL |= {"num_experts_per_tok": 2, "moe_intermediate_size": 40, "num_local_experts": 6}
_HYBRID = _SMALL | {"layer_types": ["linear_attention", "full_attention"], "num_experts": 6}
_DELTA = _HYBRID | {"head_dim": 24, "linear_key_head_dim": 20, "linear_value_head_dim": 35}
_DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_LFM2 = _HYBRID | {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1}
_SETTINGS = {
    **dict.fromkeys(["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"], _DELTA),
    **dict.fromkeys(["lfm2", "lfm2_moe"], _LFM2),
    "deepseek_v3": _SMALL
    | {"n_group": 3, "topk_group": 2, "first_k_dense_replace": 1, "num_key_value_heads": 6}
    | {"kv_lora_rank": 44, "q_lora_rank": 37, "qk_nope_head_dim": 21, "qk_rope_head_dim": 20},
    "granitemoehybrid": _HYBRID | {"mamba_n_heads": 6, "mamba_d_state": 19},
    "nemotron_h": _SMALL
    | {"num_hidden_layers": 4, "hybrid_override_pattern": "M*E-", "n_routed_experts": 6}
    | {"mamba_num_heads": 8, "mamba_head_dim": 11, "ssm_state_size": 33, "n_groups": 2},
    "gpt2": {},
    "glm4_moe": _SMALL | {"n_group": 3, "topk_group": 2},
    "gemma4_text": _SMALL
    | {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    | {"num_kv_shared_layers": 2, "vocab_size_per_layer_input": 211, "global_head_dim": 40}
    | {"hidden_size_per_layer_input": 8, "enable_moe_block": True}
    | {"num_experts": 6, "top_k_experts": 2},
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

    def long(format: str, rope: Rope) -> None:
        settings = {"rope": rope, "spread": 1.0, "num_gpu_blocks_override": 600}
        Layer(format, size=128, dtype="bfloat16", **settings).check([(3000,), (1500,), (1,)])

    for format in rig.FORMATS:
        usual = partial(check, format, size=128, group=4, dtype="bfloat16")
        odd = partial(check, format, size=80, group=3, dtype="float16", window=37)
        cases = {"bfloat16, heads of 128": usual, "float16, heads of 80, a window": odd}
        if format in ("bfloat16", "int8"):
            cases["heads of 512"] = partial(check, format, size=512, group=8, dtype="bfloat16")
        if Encoding(format).rotated:
            rope = Rope(128, tuple(0.8**pair for pair in range(64)))
            cases["centred keys"] = partial(usual, rope=rope, spread=1.0)
            cases["centred keys, a long context"] = partial(long, format, rope)
        yield format, cases


def _weights(smoke: bool) -> Iterator[tuple[str, Cases]]:
    def rounds(format: WeightFormat | None) -> bool:
        native = set(rig.plan_for(rig.config()).device.native)
        return bool(format and format.activations and {format.codes, _BF16} <= native)

    def dense(format: WeightFormat, dtype: str, tokens: int) -> None:
        oracles.check_matrix(format, dtype, "h100", _COLUMNS, tokens, rounds(format))

    def grouped(format: WeightFormat | None, tokens: int) -> None:
        oracles.check_experts(format, "bfloat16", tokens, rounds=rounds(format))

    sizes = [("bfloat16", 3), ("float16", 40), ("bfloat16", 200), ("bfloat16", 300)]
    some = slice(1 if smoke else None)
    for name, format in [*_WEIGHTS.items(), ("16 bits", None)]:
        cases = {f"experts, {n} tokens": partial(grouped, format, n) for n in (3, 40, 300)[some]}
        for dtype, n in sizes[some] if format else []:
            cases[f"{dtype}, {n} tokens"] = partial(dense, format, dtype, n)
        yield name, cases


def _families() -> Iterator[tuple[str, Cases]]:
    def check(family: str) -> None:
        oracles.check_model(rig.plan_for(rig.config(family, **_SETTINGS.get(family, _SMALL))), 1e-4)

    for family in (name for name, each in FAMILIES.items() if each.architecture):
        yield family, {"float32": partial(check, family)}


def _steps(smoke: bool) -> Iterator[tuple[str, Cases]]:
    def graphs() -> None:
        plan = rig.plan_for(rig.config("qwen3_moe", mlp_only_layers=[0], **_SMALL))
        backend = rig.start(plan)
        if not (backend.graphs and backend.overlaps):
            raise RuntimeError("start-up turned graphs or overlapped steps off")
        oracles.check_steps(plan, backend, [*_LONG, (0, 1), (2,) * 8, (1,) * 8])

    draws = partial(oracles.check_sampling, *((211, 4) if smoke else (50257, 48)))
    penalties = partial(oracles.check_running_ahead, 0, 2 if smoke else 100)
    yield "sampling", {"random settings": draws, "penalties on carried tokens": penalties}
    yield "graphs", {"decodes and prefills": graphs}
