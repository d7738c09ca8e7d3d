"""What this machine can do at best, and so the least time that a workload can take."""

import functools
import os
import platform
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from octavo.distributed.cores import siblings
from octavo.spec.config import ModelConfig
from octavo.spec.ops import Experts, multiplications
from octavo.spec.options import INSTRUCTION_SETS

# Each instruction set has those of the ones before it.
_SETS = INSTRUCTION_SETS[::-1]
_CELL_FLOPS = 6  # of a recurrent state, for a token


class Peaks(NamedTuple):
    bandwidth: float  # bytes read a second
    products: float  # FLOP/s of the best instruction for such weights, integer ones included
    attention: float  # of the best floating-point one

    @classmethod
    def of(cls, rates: Mapping[str, float], isa: str = "auto", quantized: bool = False) -> "Peaks":
        sets = _SETS[: _SETS.index(isa) + 1] if isa in _SETS else _SETS
        floats = max(rates.get(f"{each}.float", 0) for each in sets)
        kinds = ("int16", "int8") if quantized else ("int16",)
        integers = max(rates.get(f"{each}.{kind}", 0) for each in sets for kind in kinds)
        return cls(rates["bandwidth"], max(floats, integers), floats)


def cores() -> list[int]:
    return sorted(os.sched_getaffinity(0))


def physical_cores() -> list[int]:
    """One thread of each core that may be used."""
    return sorted(set(cores()) - siblings())


def processor() -> str:
    """Virtual machines give vague names, so the family and model come too."""
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    facts = {name.strip(): value.strip() for name, _, value in lines}
    if "cpu family" not in facts:
        return platform.machine()
    return f"{facts['model name']} (family {facts['cpu family']}, model {facts['model']})"


def measure_rates(threads: int | None = None) -> dict[str, float]:
    """Runs `peak.cpp`, which takes a second or two."""
    command = [f"{_built().name}/peak", str(threads or len(cores()))]
    lines = subprocess.check_output(command, text=True).splitlines()
    return {name: float(rate) for name, rate in map(str.split, lines)}


@functools.cache
def _built() -> tempfile.TemporaryDirectory[str]:
    folder, source = tempfile.TemporaryDirectory(), Path(__file__).with_name("peak.cpp")
    flags = ["-std=c++20", "-O2", "-march=native", "-ffp-contract=fast", "-pthread"]
    compiler = os.environ.get("CXX", "c++").split()
    subprocess.run([*compiler, *flags, source, "-o", f"{folder.name}/peak"], check=True)
    return folder


class Costs:
    """A model's FLOPs and bytes. Only matmuls, attention and recurrences count."""

    def __init__(self, config: ModelConfig, weight_bits: float = 16, cache_bits: float = 8) -> None:
        spec, attending = next(iter(config.specs.values())), len(config.specs)
        layers = [node.op for node in config.graph if node.layer < config.layers]
        body = sum(map(multiplications, layers))
        self._mixtures = [op for op in layers if isinstance(op, Experts)]
        self._weight_bits = weight_bits
        weights = body + config.vocab_size * config.hidden_size
        self.weight_bytes = weights * weight_bits / 8  # that one token reads
        self.token_bytes = attending * 2 * spec.kv_heads * spec.head_size * cache_bits / 8
        self.sampled_flops = 2 * weights
        # A token that nobody samples needs only its keys and values from the last layer.
        kept = config.hidden_size * 2 * spec.kv_heads * spec.head_size
        last = (node.op for node in config.graph if node.layer == config.layers - 1)
        self.prompt_flops = 2 * (body - sum(map(multiplications, last)) + kept)
        states = (each.recurrence for each in config.graph.states.values() if each.recurrence)
        self._cells = sum(each.heads * each.key_size * each.value_size for each in states)
        self._pair_flops = 4 * spec.heads * spec.head_size  # for a query and a key, in a layer
        self._layers = attending

    def read_bytes(self, tokens: int) -> float:
        """The weights that a step reads, if its tokens choose their experts at random."""

        def more(op: Experts) -> float:
            chosen = op.up.experts * (1 - (1 - op.top / op.up.experts) ** tokens)
            return (chosen / op.top - 1) * multiplications(op)

        return self.weight_bytes + sum(map(more, self._mixtures)) * self._weight_bits / 8

    def prefill(self, peaks: Peaks, requests: int, tokens: int) -> float:
        products = (tokens - 1) * self.prompt_flops + self.sampled_flops
        pairs = (self._layers - 1) * tokens * (tokens + 1) / 2 + tokens
        floats = pairs * self._pair_flops + tokens * _CELL_FLOPS * self._cells
        seconds = products / peaks.products + floats / peaks.attention
        return max(requests * seconds, self.read_bytes(requests * tokens) / peaks.bandwidth)

    def decode(self, peaks: Peaks, requests: int, context: int) -> float:
        """One step: its bytes, or its FLOPs where they take longer."""
        own = context * self.token_bytes + 4 * self._cells
        read = (self.read_bytes(requests) + requests * own) / peaks.bandwidth
        floats = context * self._layers * self._pair_flops + _CELL_FLOPS * self._cells
        attention = floats / peaks.attention
        return max(read, requests * (self.sampled_flops / peaks.products + attention))

    def limit(self, peaks: Peaks, requests: int, tokens_in: int, tokens_out: int) -> float:
        contexts = range(tokens_in + 1, tokens_in + tokens_out)
        steps = sum(self.decode(peaks, requests, context) for context in contexts)
        return self.prefill(peaks, requests, tokens_in) + steps
