"""Compiles for an absent GPU, in a process of its own since a compiler's failure can abort it.

Usage: compile_cases.py CHIP FORMAT:HEAD_SIZE[:DTYPE[:QUANTIZATION]] ...
Prints a line of JSON for each case.
"""

import json
import sys

from gpu import rig

from octavo.backends.gpu.backend import compile_absent


def compiled(chip, format, size, dtype="auto", quantization=None):
    heads = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": int(size)}
    raw = rig.config(hidden_size=1024, intermediate_size=1024, vocab_size=32000, **heads)
    flags = {"kv_cache_dtype": format, "dtype": dtype, "quantization": quantization}
    return compile_absent(rig.plan_for(raw, chip, absent=True, max_num_batched_tokens=128, **flags))


if __name__ == "__main__":
    for case in sys.argv[2:]:
        kernels = [each._asdict() for each in compiled(sys.argv[1], *case.split(":"))]
        print(json.dumps({"case": case, "kernels": kernels}), flush=True)
