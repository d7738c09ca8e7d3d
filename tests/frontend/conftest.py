import pytest
from frontend.families import load_both, save_byte_level, save_sentencepiece


@pytest.fixture(scope="session", params=[save_byte_level, save_sentencepiece])
def folder(request, tmp_path_factory):
    return request.param(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture(scope="session")
def both(folder):
    return load_both(folder)
