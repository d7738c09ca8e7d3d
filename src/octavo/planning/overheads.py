"""Estimates of the memory that a process needs beside the back end's arrays."""

from octavo.backends.sizes import STAGING_BYTES
from octavo.spec.config import ModelConfig
from octavo.spec.devices import GIB, KIB, MIB, Device
from octavo.spec.options import EngineOptions
from octavo.spec.plan import Plan

_SERVER_PROCESS = 128 * MIB  # a server's second process, with its connections
_LEAST_REQUESTS = 128 * MIB
_MOST_REQUESTS = GIB

_PYTHON = 60 * MIB  # with NumPy, the kernels, and what the allocator keeps from loading
_TRANSFORMERS = 32 * MIB
_VOCABULARY_ENTRY = KIB
_DRIVER = {"gpu": GIB, "tpu": 256 * MIB}  # a context, compiled programs, and graphs or collectives

_SCORE = 400  # a logprob, as the engine's tuple and as the answer's object
_MOST_SCORES = 20  # for each position; a request for more pays for its own answer
_BLOCK = 400  # the pool's entries and the block's hash
_TOKEN = 64  # an id in the lists of its request and its sequence


def runtime_bytes(options: EngineOptions, config: ModelConfig, device: Device) -> int:
    if not device.is_host:
        stages = device.backend == "tpu" and (options.kv_offloading_size or options.kv_cache_dir)
        return _DRIVER[device.backend] + STAGING_BYTES * bool(stages)
    if options.skip_tokenizer_init:
        return _PYTHON
    return _PYTHON + _TRANSFORMERS + _VOCABULARY_ENTRY * config.vocab_size + device.torch_bytes


def least_server_bytes(options: EngineOptions) -> int:
    """What is kept free beside the peak."""
    return _SERVER_PROCESS + (options.request_memory_bytes or _LEAST_REQUESTS)


def server_bytes(plan: Plan) -> int:
    """What a server takes of the planned device at most, beside the peak."""
    return _SERVER_PROCESS + plan.request_bytes if plan.device.is_host else 0


def request_bytes(options: EngineOptions, device: Device, left: int) -> int:
    """A server's budget for requests. By default it takes of what the engine has `left`."""
    if options.request_memory_bytes or not device.is_host:
        return options.request_memory_bytes or _MOST_REQUESTS
    usual = min(device.memory_bytes // 8, _MOST_REQUESTS)
    return max(min(usual, _LEAST_REQUESTS + left) // MIB * MIB, _LEAST_REQUESTS)


def scores_bytes(options: EngineOptions, tokens: int) -> int:
    """The results of a step that scores a prompt."""
    top = options.max_logprobs if 0 <= options.max_logprobs < _MOST_SCORES else _MOST_SCORES
    return _SCORE * tokens * (top + 1)


def bookkeeping_bytes(blocks: int, tokens: int) -> int:
    """The scheduler's, with the cache full."""
    return blocks * _BLOCK + tokens * _TOKEN
