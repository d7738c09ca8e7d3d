"""Options keep what was typed, and an empty one never opens the server."""

import json

import pytest

from octavo import OctavoError
from octavo.bench.datasets import DatasetOptions, make_samples
from octavo.cli.parser import Parser
from octavo.server.core.options import ApiOptions, HttpOptions
from octavo.spec.options import EngineOptions


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.delenv("VLLM_API_KEY", raising=False)

    def parse(*texts, flags=()):
        for index, text in enumerate(texts):
            (tmp_path / f"{index}.yaml").write_text(text)
            flags = ["--config", str(tmp_path / f"{index}.yaml"), *flags]
        return Parser("octavo", "", EngineOptions, ApiOptions, HttpOptions).read(["m", *flags])

    return parse


@pytest.mark.parametrize("key", ["api-key", "allowed-origins", "ssl-certfile", "uds"])
@pytest.mark.parametrize("value", ["", "~", "null", "''", "' '", "#secret", "&secret", "{}", "\n-"])
def test_a_guard_that_is_left_empty_is_refused(read, key, value):
    with pytest.raises(OctavoError, match=key):
        read(f"{key}: {value}\nport: 1")


@pytest.mark.parametrize("value", ["[]", "[a, '']", "!secret", "[null]", "[a, ~]"])
def test_no_key_is_made_of_nothing(read, value):
    with pytest.raises(OctavoError, match=r"api-key|secret"):
        read(f"api-key: {value}")


@pytest.mark.parametrize("value", ["", " \n"])
def test_an_empty_key_in_the_environment_is_refused(read, monkeypatch, value):
    monkeypatch.setenv("VLLM_API_KEY", value)
    with pytest.raises(OctavoError, match="VLLM_API_KEY is set, but empty"):
        read()
    assert read(flags=["--api-key", "k"])[2].keys == ["k"]


def test_a_second_file_does_not_drop_the_key_of_the_first(read):
    http = read("api-key: k", "port: 1")[2]
    assert (http.keys, http.port) == (["k"], 1)


@pytest.mark.parametrize(
    "word", ["0123456", "3.10", "1234567", "0x1F", "1_0", "1e3", "no", "1:30", "2024-13-45", ".inf"]
)
def test_text_options_keep_what_was_typed(read, word):
    engine, api, http = read(f"revision: {word}\nserved-model-name: [{word}]\napi-key: {word}")
    assert (engine.revision, api.served_model_name, http.keys) == (word, [word], [word])


def test_other_options_keep_their_yaml_meaning(read):
    text = """
        max-num-seqs: 0x10
        seed: 010
        quantization:
        enable-lora: no
        no-enable-prefix-caching: "true"
        hf-overrides: {rope_theta: 5.0, tie_word_embeddings: no}
        kv-cache-dtype-skip-layers: [0, 1]
    """
    assert read(text)[0] == EngineOptions(
        model="m",
        max_num_seqs=16,
        seed=10,
        enable_prefix_caching=False,
        hf_overrides={"rope_theta": 5.0, "tie_word_embeddings": False},
        kv_cache_dtype_skip_layers=(0, 1),
    )


@pytest.mark.parametrize(
    "speakers", ["system human gpt", "gpt Human GPT", "system gpt user assistant", "human gpt"]
)
def test_a_conversations_prompt_is_its_first_human_turn(tmp_path, speakers):
    *before, asker, answerer = speakers.split()
    turns = [(each, "an opening") for each in before] + [(asker, "question"), (answerer, "reply")]
    turns += [("human", "another question"), ("gpt", "another reply")]
    entries = [{"conversations": [{"from": who, "value": text} for who, text in turns]}]
    (tmp_path / "talks.json").write_text(json.dumps(entries))
    options = DatasetOptions(dataset_path=str(tmp_path / "talks.json"), num_prompts=1)
    samples = make_samples(options, 0, [], lambda text: list(text.encode()), 99)
    assert samples == [(list(b"question"), len("reply"))]
