"""What the tests of ranks have in common."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
from support import answer_scores, greedy, prompt_scores, random_tokens

from octavo import LLM

# An odd vocabulary, MLP and depth, and fewer KV heads than ranks.
ODD = {"num_hidden_layers": 3, "intermediate_size": 151, "num_attention_heads": 4}
ODD |= {"num_key_value_heads": 1, "tie_word_embeddings": True}
SMALL = {"dtype": "float32", "skip_tokenizer_init": True, "kv_cache_memory_bytes": "32M"}
SMALL |= {"max_model_len": 256, "max_num_batched_tokens": 48}
_LOOPBACK_ONLY = ["unshare", "-n", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]


def start(model, tp=1, pp=1, **flags):
    return LLM(model, tensor_parallel_size=tp, pipeline_parallel_size=pp, **SMALL | flags)


def logprobs(llm, lengths=(70, 5, 33), count=6):
    """Of some prompts, which run together and in chunks, and of their answers."""
    prompts = [random_tokens(length, seed=length) for length in lengths]
    params = greedy(count, prompt_logprobs=0, logprobs=0, ignore_eos=True)
    outputs = llm.generate(prompts, params, use_tqdm=False)
    return [x for each in outputs for x in prompt_scores(each) + answer_scores(each.outputs[0])]


def gap(ours, theirs):
    return np.abs(np.subtract(ours, theirs)).mean()


def ranks_below(pid=None):
    """The child processes that are ranks, in order."""
    found = []
    for each in psutil.Process(pid).children(recursive=True):
        with suppress(psutil.Error):
            if "octavo.distributed.worker" in (words := each.cmdline()):
                found.append((int(words[-2]), each))
    return [process for _, process in sorted(found, key=lambda pair: pair[0])]


def offline(function, *arguments):
    """Calls a function in a process whose only network is loopback, where the system allows it."""
    code = f"import json, sys, {function.__module__} as m; m.{function.__name__}"
    command = [sys.executable, "-c", code + "(*json.loads(sys.argv[1]))"]
    command.append(json.dumps(arguments, default=str))
    with suppress(OSError, subprocess.CalledProcessError):
        subprocess.run([*_LOOPBACK_ONLY, "true"], check=True, capture_output=True)
        command = _LOOPBACK_ONLY + command
    environment = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
    environment |= {"PYTHONPATH": str(Path(__file__).parents[1]), "HF_HUB_OFFLINE": "1"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stderr[-6000:]
    return result
