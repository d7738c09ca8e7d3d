"""Compiles for an absent GPU, in a process of its own since a compiler's failure can abort it.

Usage: compile_cases.py CHIP FORMAT:HEAD_SIZE[:DTYPE[:QUANTIZATION[:drafts|encoder]]] ...
Prints a line of JSON for each case.
"""

import json
import sys
from dataclasses import replace

from gpu import rig
from graph.varied import as_encoder, with_slots

from octavo import models
from octavo.backends.gpu.backend import compile_absent


def compiled(chip, format, size, dtype="auto", quantization=None, kind=None):
    heads = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": int(size)}
    raw = rig.config(hidden_size=1024, intermediate_size=1024, vocab_size=32000, **heads)
    flags = {"kv_cache_dtype": format, "dtype": dtype, "quantization": quantization or None}
    config = models.read_config(raw, "tiny")
    if kind:
        config = with_slots(as_encoder(config) if kind == "encoder" else config, 4, 24)
        flags["max_model_len"] = 128
    plan = rig.plan_for(config, chip, absent=True, max_num_batched_tokens=128, **flags)
    return compile_absent(replace(plan, encodes=bool(kind), draft_tokens=3 * (kind == "drafts")))


if __name__ == "__main__":
    for case in sys.argv[2:]:
        kernels = [each._asdict() for each in compiled(sys.argv[1], *case.split(":"))]
        print(json.dumps({"case": case, "kernels": kernels}), flush=True)
