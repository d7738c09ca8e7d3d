import json
import sys

import numpy as np
import pytest
from accuracy.rig import (
    SMALL,
    as_json,
    divergence,
    edited,
    fp8,
    int8,
    octavo,
    refusal,
    save_ids,
)
from support import SMOL, random_tokens

from octavo.accuracy import texts
from octavo.checkpoint.source import Source
from octavo.frontend.tokenizer import FILES, Tokenizer

DOCUMENTS = [random_tokens(250, seed=1), random_tokens(70, seed=2)]
WINDOWS = [DOCUMENTS[0][:150], DOCUMENTS[0][150:], DOCUMENTS[1]]
RECALLS = texts.recall_windows(WINDOWS, None, 150)


@pytest.fixture
def command(random_model, tmp_path):
    text = save_ids(tmp_path / "ids.jsonl", *DOCUMENTS)
    flags = ["--skip-tokenizer-init", "--max-model-len", 150]
    return ["eval", random_model(**SMALL), "--text", text, *flags]


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer(SMOL, Source(SMOL).find_all(FILES))


@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_the_figures_agree_with_transformers(command, device):
    from accuracy.recipe import Recipe

    oracle = Recipe(command[1])
    stores = {
        "float32": None,
        "fp8_e4m3": lambda layer, k, v: (fp8(k), fp8(v)),
        "int8": lambda layer, k, v: (oracle.keys(layer, k, int8), int8(v)),
        "k=int8,v=fp8_e4m3": lambda layer, k, v: (oracle.keys(layer, k, int8), fp8(v)),
    }
    result = as_json(
        *command, "--device", device, "--dtype", "float32", "--kv-cache-dtype", *stores
    )
    following = np.concatenate([each[1:] for each in WINDOWS])
    positions = np.concatenate([np.arange(len(each) - 1) for each in WINDOWS])
    assert (result["tokens"], result["windows"]) == (len(following), 3)
    true = np.concatenate([oracle.logprobs(each) for each in WINDOWS])
    for row, (name, store) in zip(result["formats"], stores.items(), strict=True):
        other = np.concatenate([oracle.logprobs(each, store) for each in WINDOWS])
        kl = divergence(true, other)
        # A value on the edge between two codes may round either way, and that spreads.
        near = {"rel": 0.05, "abs": 1e-9}
        assert row["kv_cache_dtype"] == name
        assert row["kl"] == pytest.approx(kl.mean(), **near)
        error = kl.std(ddof=1) / len(kl) ** 0.5
        assert row["kl_standard_error"] == pytest.approx(error, rel=0.15, abs=1e-9)
        first = kl[positions < result["positions"][1]].mean()
        assert row["kl_by_position"][0] == pytest.approx(first, **near)
        agreement = (true.argmax(1) == other.argmax(1)).mean()
        assert row["top1_agreement"] == pytest.approx(agreement, abs=0.01)
        perplexity = np.exp(-other[np.arange(len(other)), following].mean())
        assert row["perplexity"] == pytest.approx(perplexity, rel=2e-3)
        true_recall, recall = (
            np.concatenate([oracle.logprobs(each.tokens, own, last=29) for each in RECALLS])
            for own in (None, store)
        )
        assert result["recall_tokens"] == len(recall) == 58
        assert row["recall_kl"] == pytest.approx(divergence(true_recall, recall).mean(), **near)
        repeats = np.concatenate([each.tokens[-29:] for each in RECALLS])
        assert row["recall_accuracy"] == (recall.argmax(1) == repeats).mean()


@pytest.mark.parametrize(("length", "count", "windows"), [(128, 25, 2), (200, 40, 2), (999, 64, 1)])
def test_a_recall_repeats_distinct_tokens_after_a_piece_of_the_text(length, count, windows):
    text, found = [*DOCUMENTS[0], *DOCUMENTS[1]], texts.recall_windows(WINDOWS, None, length)
    assert len({tuple(tokens[:count]) for tokens, _ in found}) == windows
    for tokens, repeat in found:
        assert len(tokens) == min(length, len(text))
        assert tokens[:count] == tokens[repeat:]
        assert len(set(tokens[:count]) & set(text)) == count
        assert bytes(tokens[count:repeat]) in bytes(text)


def test_a_text_too_short_for_recall_is_still_measured(command):
    flags = ["--max-tokens", 100, "--formats", "int4"]
    assert "Recall of far tokens needs" in octavo(*command, *flags)[1]
    _, row = as_json(*command, *flags)["formats"]
    assert (row["kl"] > 0, row["recall_kl"]) == (True, None)


def test_sizes_are_those_of_the_plan_and_errors_grow_as_bits_shrink(command):
    rows = as_json(*command, "--kv-cache-memory-bytes", "1M")["formats"]
    rows = {row["kv_cache_dtype"]: row for row in rows}
    order = ["bfloat16", "int8", "fp8_e4m3", "fp8_e5m2"]
    for layer in range(4):
        assert sorted(order, key=lambda name: rows[name]["error_by_layer"][layer]) == order
    assert rows["int8"]["kl"] < rows["k=int8,v=int4"]["kl"] < rows["int4"]["kl"]
    assert (rows["int4"]["bits"], rows["int4"]["bytes_per_token"]) == (4.5, 4 * 2 * 2 * 18)
    for name, row in rows.items():
        flags = ["--kv-cache-memory-bytes", "1M", "--kv-cache-dtype", name]
        plan = as_json("plan", command[1], "--max-model-len", 150, *flags)
        assert row["kv_cache_tokens"] == plan["kv_cache_tokens"]
        assert row["planned_bits"] == plan["kv_cache_bits"]


def test_quantized_weights_are_measured_against_the_checkpoints(command):
    def rows(method):
        return as_json(*command, "-q", method, "--formats", "int4", "--dtype", "float32")["formats"]

    (plain, weights, both), (_, coarse, _) = rows("int8"), rows("int4")
    assert [each["quantization"] for each in (plain, weights, both)] == [None, "int8", "int8"]
    assert plain["kl"] == 0 < weights["kl"] < min(both["kl"], coarse["kl"] / 10)
    assert coarse["weights_bytes"] < weights["weights_bytes"] < plain["weights_bytes"]


@pytest.mark.parametrize(("name", "start"), [("a.PNG", b"\x89PNG"), ("a.svg", b"<?xml")])
def test_the_table_and_the_plot(command, tmp_path, name, start):
    flags = ["--kv-cache-dtype", "int8,int4", "--kv-cache-dtype-skip-layers", 1]
    status, out, _ = octavo(*command, *flags, "--plot", tmp_path / name)
    assert status == 0
    assert "317 tokens in 3 windows of up to 150" in out
    assert "recall KL" in out
    assert "\nint4 except bfloat16 in layer 1 " in out
    assert (tmp_path / name).read_bytes().startswith(start)


def test_what_cannot_work_is_refused(command, tmp_path, monkeypatch):
    assert "did you mean int8" in refusal(*command, "--kv-cache-dtype", "fp8", "imt8")
    assert "must end in .png" in refusal(*command, "--plot", tmp_path / "a.doc")
    assert "can be written" in refusal(*command, "--plot", tmp_path / "no" / "a.png")
    assert "Pass 1024 or less" in refusal(*command, "--max-model-len", 2000)
    assert "needs a tokenizer" in refusal("eval", command[1], "--skip-tokenizer-init")
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "octavo[plot]" in refusal(*command, "--plot", tmp_path / "a.png")


def test_a_model_whose_logits_are_not_finite_is_refused(command, tmp_path):
    def poison(tensors):
        tensors["model.embed_tokens.weight"][DOCUMENTS[1][5]] = np.nan

    command[1] = edited(command[1], tmp_path / "model", poison)
    assert "not finite even with an unquantized cache" in refusal(*command)


@pytest.mark.parametrize(
    ("name", "content", "problem"),
    [
        ("a.txt", " \n\n", "no text"),
        ("a.jsonl", '{"text": "a b"}\n\n{"text": "c', "line 3 is not valid JSON"),
        ("a.jsonl", '{"text": "a b"}\n{"body": "c"}', 'line 2: a document needs a "text"'),
        ("a.jsonl", '{"text": 5}', "line 1: a document needs"),
        ("a.jsonl", '{"messages": [{"content": "a"}]}', "line 1: messages[0] must have a role"),
        ("a.json", "[[1, -2]]", "item 1 has a token outside"),
    ],
)
def test_a_bad_text_is_refused_by_line(tokenizer, tmp_path, name, content, problem):
    (tmp_path / name).write_text(content)
    with pytest.raises(ValueError, match=problem.replace("[", r"\[")):
        texts.read_windows(tmp_path / name, tokenizer, 49152, 64, 1000)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_texts_are_read_however_they_were_saved(tokenizer, tmp_path, encoding):
    def read(name, content, length=64, total=1000):
        (tmp_path / name).write_text(content, encoding=encoding, newline="\r\n")
        windows = texts.read_windows(tmp_path / name, tokenizer, 49152, length, total)
        return [tokenizer.decode(each) for each in windows]

    first, second = "Déjà vu,\nagain\u2028and again", "one two three four five"
    lines = [json.dumps({"text": first}, ensure_ascii=False), "", json.dumps({"Prompt": second})]
    assert read("a.txt", first + "\n") == [first]
    assert read("a.JSONL", "\n".join(lines)) == read("a", "\n".join(lines)) == [first, second]
    assert read("a.json", json.dumps([first, {"text": second}], indent=1)) == [first, second]
    assert read("a.txt", second, length=3) == ["one two three", " four five"]
    assert read("a.txt", second, length=2, total=4) == ["one two", " three four"]
    (chat,) = read("a.jsonl", json.dumps({"messages": [{"role": "user", "content": "Hello"}]}))
    assert "<|im_start|>user\nHello" in chat


def test_every_window_starts_with_the_start_token_of_a_model_that_has_one(tmp_path):
    tokenizer = Tokenizer(SMOL, Source(SMOL).find_all(FILES))
    tokenizer.hf.add_bos_token = True
    (tmp_path / "a.txt").write_text("one two three four five")
    windows = texts.read_windows(tmp_path / "a.txt", tokenizer, 49152, 4, 100)
    start = tokenizer.hf.bos_token
    assert list(map(tokenizer.decode, windows)) == [f"{start}one two three", f"{start} four five"]
    lead = windows[0][0]
    [(tokens, repeat)] = texts.recall_windows([[lead, *range(10, 160)]], tokenizer, 150)
    assert (tokens.index(lead), tokens.count(lead), tokens[1:31]) == (0, 1, tokens[repeat:])


def test_the_built_in_texts_share_no_passage():
    def passages(path):
        words = path.read_text().split()
        return {tuple(words[at : at + 6]) for at in range(len(words))}

    assert not passages(texts.EVALUATION) & passages(texts.CALIBRATION)
