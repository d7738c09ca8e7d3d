"""Small models and batches. On a machine with a GPU they run on it, and elsewhere interpreted.

Nothing here needs more than NumPy, ml_dtypes, PyTorch and Triton.
"""

import functools
import importlib
import random
import zlib
from dataclasses import replace

import numpy as np
import torch

from octavo import models
from octavo.backends.arrays import NUMPY_TYPES
from octavo.graph.sharding import weight_table
from octavo.models.registry import Family
from octavo.planning import host
from octavo.planning.planner import make_plan
from octavo.spec.batch import (
    NULL_BLOCK,
    Batch,
    LogitsRequest,
    SamplingMetadata,
    Segment,
    StateSlots,
)
from octavo.spec.config import Naming
from octavo.spec.devices import CHIPS
from octavo.spec.fields import Fields
from octavo.spec.formats import CACHE_DTYPES, Encoding, KeyStatistics
from octavo.spec.options import EngineOptions
from octavo.spec.rank import Rank
from octavo.spec.weights import Quantized

PRESENT = torch.cuda.is_available()
KIND = "rocm" if torch.version.hip else "cuda"
GPUS = [name for name, chip in CHIPS.items() if chip.device.backend == "gpu"]
FORMATS = list(CACHE_DTYPES)
VOCAB = 211

_LLAMA = {
    "model_type": "llama",
    "vocab_size": VOCAB,
    "hidden_size": 90,
    "intermediate_size": 150,
    "num_hidden_layers": 1,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 22,
    "max_position_embeddings": 1024,
}
_GPT2 = {"vocab_size": VOCAB, "n_embd": 75, "n_head": 3, "n_layer": 2, "n_inner": 101}


def config(model_type="llama", **settings):
    return (_GPT2 if model_type == "gpt2" else _LLAMA) | {"model_type": model_type} | settings


def traced(trace):
    """The config of a family that is not registered."""
    return models.trace(Family("Test", trace), Fields({}, "test"), "Test", Naming(("",)))


@functools.cache
def _present():
    return host.probe(EngineOptions(model="any", device=KIND))


def plan_for(raw, chip="h100", absent=False, **flags):
    """For the GPU that is here, if any. It converts FP8 in software if `chip` would."""
    device = CHIPS[chip].device
    flags = {"num_gpu_blocks_override": 80, "max_num_seqs": 8, "dtype": "float32"} | flags
    flags = {"max_num_batched_tokens": 512, "interpret": not (PRESENT or absent)} | flags
    here = device
    if PRESENT and not absent:
        kept = (each for each in _present().native if each.bits > 8 or each in device.native)
        here = replace(_present(), native=tuple(kept), fp8=device.fp8)
    config = models.read_config(raw, "tiny") if isinstance(raw, dict) else raw
    return make_plan(EngineOptions(model="tiny", **flags), config, here)


def with_statistics(plan, spread=1.0):
    """Random ones. Any give the same scores, but for rounding."""
    generator, found = np.random.default_rng(1), {}
    for layer, spec in plan.config.specs.items():
        shape = spec.kv_heads, spec.head_size
        mean, balance = generator.normal(0, spread, shape), 2 ** generator.uniform(-1, 1, shape)
        if rope := plan.config.graph.key_rope(layer):
            balance[:, rope.pairs[1]] = balance[:, rope.pairs[0]]
        if not spec.rope_size:
            found[layer] = KeyStatistics(*(x.astype("f").tobytes() for x in (mean, balance)))
    return replace(plan, key_statistics=found)


def runtime_for(plan):
    from octavo.backends.gpu.interpreted import Interpreted
    from octavo.backends.gpu.present import Present

    return Interpreted(plan) if plan.interpret else Present(plan, 0)


def read_random(weight, start, stop):
    name = weight.tensor(weight.parts[0]) if weight.parts else weight.name
    generator = np.random.default_rng(zlib.crc32(name.encode()))
    rows, columns, format = weight.rows, weight.columns, weight.format
    if weight.name.endswith("A_log"):  # so that a state lasts for some steps
        return generator.uniform(-5, 1, rows)[start:stop]
    if columns is None:
        return generator.normal(0 if weight.name.endswith("bias") else 1, 0.12, rows)[start:stop]
    if format is None:
        return generator.normal(0, 0.12, (rows, columns)).astype(np.float32)[start:stop]
    top = {Encoding.INT4: 8, Encoding.INT8: 128, Encoding.E4M3: 448}.get(format.codes, 6)
    grouped = (rows, format.groups(columns))
    codes = np.floor(generator.uniform(-top, top, (rows, columns)))
    scales = generator.uniform(0.1, 0.3, grouped) * generator.choice([-1, 1], grouped) / top
    factors = generator.uniform(0.001, 0.002, (rows, 1)).astype(np.float32)
    scales /= factors if format.row_factors else 1
    zeros = generator.integers(-top // 2, top // 2, grouped).astype(np.int8)
    return Quantized(
        codes.astype(NUMPY_TYPES[format.codes])[start:stop],
        scales.astype(NUMPY_TYPES[format.scales])[start:stop],
        zeros[start:stop] if format.zero_points else None,
        generator.permutation(columns).astype(np.int32) if format.reordered else None,
        factors[start:stop] if format.row_factors else None,
    )


def start(plan, kind="gpu", runtime=None):
    """A back end with random weights and a cache."""
    if runtime is None:
        module = importlib.import_module(f"octavo.backends.{kind}.backend")
        backend = module.create(plan, Rank.whole(plan))
    else:
        from octavo.backends.gpu.executor import GpuBackend

        backend = GpuBackend(plan, Rank.whole(plan), runtime)
    backend.load(weight_table(plan.config), read_random)
    backend.allocate(plan)
    return backend


def conversation(plan, *steps, seed=0):
    """Batches in which sequence i grows by step[i] tokens, with the logits of every row.

    The blocks are scattered, and one that has left a window is the next that any group gets. A
    recurrent state mostly moves to another slot, and leaves copies on its way.
    """
    generator, size = random.Random(seed), plan.block_size
    free = generator.sample(range(1, plan.blocks + 1), plan.blocks)
    owned, lengths, slots = {}, {}, {}
    for step in steps:
        batch = Batch()
        spare = [
            each
            for each in range(plan.states.slots if plan.states else 0)
            if each not in slots.values()
        ]
        for index, count in enumerate(step):
            tables = owned.setdefault(index, [[] for _ in plan.groups])
            begun = lengths.get(index, 0)
            lengths[index] = begun + count
            for group, table in zip(plan.groups, tables, strict=True):
                gone = slice(group.pinned(size), group.first_block(begun, size))
                free += filter(None, table[gone])
                table[gone] = [NULL_BLOCK] * len(table[gone])
            for table in tables:
                while len(table) * size < begun + count:
                    table.append(free.pop())
            if count:
                batch.tokens += generator.choices(range(plan.config.vocab_size), k=count)
                batch.segments.append(Segment(begun, count, list(map(list, tables))))
            if count and plan.states:
                source = slots.get(index, 0)
                slots[index] = source if begun and generator.random() < 0.3 else spare.pop()
                ends = sorted(generator.choices(range(count + 1), k=generator.randint(0, 2)))
                snapshots = [(end, spare.pop()) for end in ends]
                batch.states.append(StateSlots(source, slots[index], snapshots))
                if count in ends:  # the next step goes on from the copy
                    slots[index] = snapshots[-1][1]
        batch.logits_requests = [
            LogitsRequest(row, SamplingMetadata(), logprobs=0) for row in range(len(batch.tokens))
        ]
        yield batch


def numbers(tensor):
    return tensor.float().cpu().numpy()
