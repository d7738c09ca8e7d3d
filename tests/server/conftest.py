import pytest
from server.harness import TINY, Server, retagged
from support import GPT2, SMOL

# It shows every field, so conversations that differ get different tokens.
TEMPLATE = (
    "{{ tools | tojson if tools }}{{ documents | tojson if documents }}{{ reasoning_effort }}"
    "{% for m in messages %}<|im_start|>{{ m.role }}:{{ m.reasoning }}"
    "{{ m.tool_calls | tojson if m.tool_calls }}{{ m.tool_call_id }}|{{ m.content }}<|im_end|>"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant:"
    "{{ '<think>' if enable_thinking }}{% endif %}"
)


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


@pytest.fixture(scope="session")
def agent_server(tmp_path_factory):
    """Random weights behind all that agents use: parsers, tokens for the tags, and two keys."""
    tags = {"<gh_stars>": "<tool_call>", "<filename>": "<think>", "<reponame>": "</think>"}
    flags = ["--tokenizer", retagged(tmp_path_factory.mktemp("agent"), tags)]
    flags += ["--chat-template", TEMPLATE, "--reasoning-parser", "qwen3", "--max-model-len", 1024]
    flags += ["--enable-auto-tool-choice", "--tool-call-parser", "hermes", "--api-key", "a", "b"]
    flags += ["--override-generation-config", '{"max_new_tokens": 200}']
    with Server(*TINY, *flags, "--enable-log-requests", "--max-log-len", 40, key="a") as server:
        yield server
