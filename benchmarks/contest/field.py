"""What is run, and who runs it with which settings."""

from collections.abc import Mapping
from typing import Any, NamedTuple

SMALL, LARGE = "HuggingFaceTB/SmolLM2-135M-Instruct", "llama-3.2-1b"
MIXTURE = "ibm-granite/granite-3.1-1b-a400m-instruct"
HYBRID = "qwen3.5-0.8b"

Settings = dict[str, Any]


class Size(NamedTuple):
    requests: int
    tokens_in: int
    tokens_out: int

    def __str__(self) -> str:
        return f"{self.requests} × ({self.tokens_in} + {self.tokens_out})"  # noqa: RUF001


class Workload(NamedTuple):
    model: str
    size: Size
    trial: Size  # on the small model, it chooses each peer's settings
    bits: int = 16  # of everyone's weights
    quotes: bool = False  # the prompt is real text that the answer copies, and everyone speculates


WORKLOADS = {
    "single": Workload(SMALL, Size(1, 32, 256), Size(1, 8, 48)),
    "chat": Workload(SMALL, Size(32, 128, 128), Size(32, 12, 12)),
    "batch": Workload(SMALL, Size(16, 1024, 100), Size(4, 256, 16)),
    "long": Workload(SMALL, Size(4, 4096, 256), Size(1, 1024, 48)),
    "1B": Workload(LARGE, Size(4, 1024, 100), Size(4, 256, 16)),
    "quote": Workload(SMALL, Size(1, 320, 256), Size(1, 96, 64), quotes=True),
    "int4-prompt": Workload(LARGE, Size(1, 512, 1), Size(4, 256, 16), bits=4),
    "int4-single": Workload(LARGE, Size(1, 4, 48), Size(1, 8, 48), bits=4),
    "int4-streams": Workload(LARGE, Size(12, 4, 32), Size(32, 12, 12), bits=4),
    "int8-prompt": Workload(LARGE, Size(1, 512, 1), Size(4, 256, 16), bits=8),
    "int8-single": Workload(LARGE, Size(1, 4, 48), Size(1, 8, 48), bits=8),
    "int8-streams": Workload(LARGE, Size(12, 4, 32), Size(32, 12, 12), bits=8),
    "hybrid": Workload(HYBRID, Size(1, 32, 128), Size(1, 8, 48)),
    "hybrid-batch": Workload(HYBRID, Size(16, 128, 32), Size(32, 12, 12)),
    "moe": Workload(MIXTURE, Size(1, 32, 128), Size(1, 8, 48)),
    "moe-batch": Workload(MIXTURE, Size(16, 64, 32), Size(32, 12, 12)),
    "moe-int4": Workload(MIXTURE, Size(1, 32, 128), Size(1, 8, 48), bits=4),
    "moe-batch-int4": Workload(MIXTURE, Size(16, 64, 32), Size(32, 12, 12), bits=4),
}


class Contestant(NamedTuple):
    name: str
    engine: str
    candidates: list[Settings]
    workloads: tuple[str, ...] = ()  # a variant's; the others run them all
    # What its limit is computed for. Peers share Octavo's, whichever formats suit them best.
    weight_bits: float = 16
    cache_bits: float = 8
    isa: str = "auto"
    changes: tuple[Settings, ...] = ()  # tried on the best candidate alone, to spare starts

    @property
    def is_peer(self) -> bool:
        return self.engine != "octavo" and not self.workloads

    def runs(self, workload: str) -> bool:
        model, bits = WORKLOADS[workload].model, WORKLOADS[workload].bits
        if self.engine == "vllm" and model == MIXTURE and bits < 16:
            return False  # `to_compressed.py` would leave the experts as they are
        return not self.workloads or workload in self.workloads


def _octavo(**changes: str) -> list[Settings]:
    return [{"dtype": "bfloat16", "kv_cache_dtype": "fp8"} | changes]


def _llama(weights: str) -> list[Settings]:
    return [{"weights": weights, "flash_attention": flash} for flash in (True, False)]


OCTAVO = Contestant("Octavo", "octavo", _octavo())
VARIANTS = {
    **{
        f"int{bits}-cache": [
            Contestant(
                f"Octavo, int{bits} cache",
                "octavo",
                _octavo(kv_cache_dtype=f"int{bits}"),
                ("long",),
                cache_bits=bits,
            )
        ]
        for bits in (8, 4)
    },
    "int8": [
        Contestant(
            "Octavo, int8 weights", "octavo", _octavo(quantization="int8"), ("single", "batch"), 8.5
        ),
        Contestant("llama.cpp, Q8_0", "llama.cpp", _llama("q8_0"), ("single",), 8.5),
    ],
    "avx2": [
        Contestant(
            "Octavo, AVX2", "octavo", _octavo(cpu_isa="avx2"), ("single", "batch"), isa="avx2"
        )
    ],
}
PEERS = ("vllm", "openvino", "llama.cpp")


def peers(rates: Mapping[str, float]) -> list[Contestant]:
    """Each peer with the settings that could be its best on a processor with these rates."""
    bfloat16 = "avx512bf16.float" in rates
    vllm = [] if bfloat16 else [{"dtype": "float32", "kv_cache_dtype": "auto"}]
    # Without AVX-512 vLLM refuses an 8-bit cache, and torch multiplies a batch five times slower
    # in 16 bits than in float32.
    if "avx512.float" in rates:
        vllm += ({"dtype": "bfloat16", "kv_cache_dtype": cache} for cache in ("fp8", "auto"))
    openvino = [
        {"cache": cache, "batched_tokens": tokens}
        for cache in ("u8", "bf16" if bfloat16 else "f16")
        for tokens in (256, 2048)
    ]
    return [
        Contestant("vLLM", "vllm", vllm),
        Contestant("OpenVINO GenAI", "openvino", openvino),
        Contestant("llama.cpp", "llama.cpp", _llama("f16") + _llama("bf16")),
    ]


def set_up(who: Contestant, workload: Workload) -> Contestant:
    """With the settings that it may have in that workload."""
    if workload.quotes:
        who = _looking_up(who)
    if workload.bits < 16:
        who = _quantized(who, workload.bits)
    if who.engine == "vllm" and (workload.model == HYBRID or workload.bits == 4):
        who = _changed(who, {"dtype": "bfloat16"})  # its kernels for these take no float32
    return who


def _changed(who: Contestant, changes: Settings) -> Contestant:
    distinct = {str(new): new for new in (each | changes for each in who.candidates)}
    return who._replace(candidates=list(distinct.values()))


def _looking_up(who: Contestant) -> Contestant:
    """With drafts from the engine's own search of the prompt, and of no earlier answer."""
    first = {"lookup": 15 if who.engine == "octavo" else 7}
    return _changed(who, first)._replace(changes=({"lookup": 15},))


def _quantized(who: Contestant, bits: int) -> Contestant:
    """All have a 16-bit cache, so that their KL is that of the weights and of what was timed."""
    changes = {
        "octavo": {"quantization": f"int{bits}", "kv_cache_dtype": "auto"},
        "vllm": {"weights": "w8a8" if bits == 8 else "w4a16", "kv_cache_dtype": "auto"},
        "openvino": {"weights": f"int{bits}"},
        # Not Q4_K_M: it falls back to other types on the small model, whose trial and KL count.
        "llama.cpp": {"weights": f"q{bits}_0"},
    }
    wide = [each for each in who.candidates if each.get("cache") != "u8"]
    who = who._replace(candidates=wide, weight_bits=bits + 0.5, cache_bits=16)
    return _changed(who, changes[who.engine])
