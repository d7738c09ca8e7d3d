import functools
import json
import signal

import hypothesis
import pytest
from support import GPT2, SMOL, load, save_random_model

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")
# A shell's background job ignores Ctrl-C, and so would the processes that tests send it to.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def random_model(tmp_path_factory):
    """A function like `save_random_model` that makes each model once. Do not change the files."""

    @functools.cache
    def make(model_type, settings):
        folder = tmp_path_factory.mktemp(model_type)
        return save_random_model(folder, model_type, **json.loads(settings))

    return lambda model_type="llama", **settings: make(model_type, json.dumps(settings))


@pytest.fixture(scope="session")
def smol():
    with load(SMOL, kv_cache_dtype="fp8") as llm:
        yield llm


@pytest.fixture(scope="session")
def gpt2():
    with load(GPT2) as llm:
        yield llm
