import pytest
from server.harness import TINY, Server
from support import GPT2, SMOL


@pytest.fixture(scope="session")
def gpt2_server():
    flags = ["--api-key", "first", "sécond", "--max-num-seqs", 8, "--dtype", "float32"]
    with Server(GPT2, *flags, key="first") as server:
        yield server


@pytest.fixture(scope="session")
def smol_server():
    flags = ["--served-model-name", "Smol LM 2", 'a"b\\c', "--enable-prefix-caching"]
    flags += ["--kv-cache-dtype", "fp8", "--enable-prompt-tokens-details"]
    flags += ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    with Server(SMOL, *flags, "--reasoning-parser", "qwen3") as server:
        yield server


@pytest.fixture(scope="session")
def tiny_server():
    with Server(*TINY, "--max-model-len", 64, "--scheduling-policy", "priority") as server:
        yield server
