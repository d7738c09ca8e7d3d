"""The pooling routes, with published models and sentence-transformers as their oracle."""

import base64
import json
from contextlib import closing

import numpy as np
import openai
import pytest
from pooling.rig import CLS, SEP, save_model, transformers_rows
from server.harness import Server, eventually, run

from octavo.server.core import limits

MINI = "sentence-transformers/all-MiniLM-L6-v2"
MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"
FLAGS = ["--dtype", "float32"]
TEXTS = ["Crème brûlée", "北京欢迎你 🎉", "The capital of France is Paris.", ""]
LONG = "one word after another " * 200
BODIES = {
    "/v1/embeddings": {"input": "a"},
    "/pooling": {"input": "a"},
    **{path: {"queries": "a", "documents": "b"} for path in ("/score", "/v1/score")},
    **{f"{v}/rerank": {"query": "a", "documents": ["b"]} for v in ("", "/v1", "/v2")},
}


@pytest.fixture(scope="module")
def embedder():
    flags = ["--api-key", "k", "--scheduling-policy", "priority", "--request-memory-bytes", "64M"]
    flags += ["--chat-template", "{% for m in messages %}{{ m.content }} {% endfor %}"]
    with Server(MINI, *FLAGS, *flags, key="k") as server:
        yield server


@pytest.fixture(scope="module")
def oracle():
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(MINI, device="cpu")


def embed(server, input, **fields):
    return server.client.embeddings.create(model=MINI, input=input, **fields)


@pytest.mark.parametrize("form", [{}, {"encoding_format": "float"}])  # the client's own is base64
def test_embeddings_agree_with_sentence_transformers(embedder, oracle, form):
    answer = embed(embedder, [*TEXTS, LONG], extra_body={"truncate_prompt_tokens": -1}, **form)
    assert [each.index for each in answer.data] == [0, 1, 2, 3, 4]
    found = [each.embedding for each in answer.data]
    np.testing.assert_allclose(found, oracle.encode([*TEXTS, LONG]), atol=1e-4)
    tokens = sum(map(len, oracle.tokenizer(TEXTS)["input_ids"])) + 256
    assert (answer.usage.prompt_tokens, answer.usage.total_tokens) == (tokens, tokens)


def test_every_form_of_input_gives_the_same_embedding(embedder, oracle):
    ids, wanted = oracle.tokenizer(TEXTS[2])["input_ids"], embed(embedder, TEXTS[2]).data[0]
    assert embed(embedder, ids).data == embed(embedder, [ids]).data == [wanted]
    chat = {"messages": [{"role": "user", "content": TEXTS[2]}], "add_special_tokens": True}
    for path in ("/v1/embeddings", "/invocations"):
        assert embedder.ask(path, chat | {"priority": -3})[1]["data"] == [wanted.to_dict()]
    short = np.array(wanted.embedding[:32])
    found = embed(embedder, TEXTS[2], dimensions=32).data[0].embedding
    np.testing.assert_allclose(found, short / np.linalg.norm(short), atol=1e-6)


def test_pooling_gives_a_row_for_each_token(embedder, oracle):
    body = {"input": TEXTS[2], "task": "token_embed", "use_activation": False}
    rows = embedder.ask("/pooling", body)[1]["data"][0]["data"]
    np.testing.assert_allclose(
        rows, oracle.encode(TEXTS[2], output_value="token_embeddings"), atol=1e-4
    )
    packed = embedder.ask("/pooling", body | {"encoding_format": "base64", "endianness": "big"})[1]
    values = np.frombuffer(base64.b64decode(packed["data"][0]["data"]), ">f4")
    assert values.reshape(len(rows), -1).tolist() == rows


def test_an_embedder_ranks_by_cosine(embedder, oracle):
    cosines = oracle.encode(TEXTS) @ oracle.encode("Where is the Louvre?")
    body = {"query": "Where is the Louvre?", "documents": [*TEXTS[:3], {"text": ""}], "top_n": 3}
    results = embedder.ask("/v2/rerank", body)[1]["results"]
    assert [each["index"] for each in results] == np.argsort(-cosines)[:3].tolist()
    for each in results:
        assert each["document"]["text"] == TEXTS[each["index"]]
        assert each["relevance_score"] == pytest.approx(cosines[each["index"]], abs=1e-4)


@pytest.mark.parametrize(("path", "body"), BODIES.items())
def test_each_route_needs_the_key_and_is_counted(embedder, path, body):
    assert embedder.ask(path, body, headers={})[0] == 401
    before = embedder.metric("prompt_tokens_total")
    status, answer = embedder.ask(path, body)
    assert (status, answer["model"]) == (200, MINI)
    assert embedder.metric("prompt_tokens_total") - before == answer["usage"]["prompt_tokens"] > 0
    assert embedder.metric("generation_tokens_total") == 0
    assert path in embedder.ask("/openapi.json")[1]["paths"]


@pytest.mark.parametrize(
    ("path", "body", "param", "words"),
    [
        ("/v1/embeddings", {"input": ["a", LONG]}, "input", "maximum context length is 256"),
        ("/v1/embeddings", {"input": [[5], [6], []]}, "input", "at index 2 is empty"),
        ("/v1/embeddings", {"input": LONG, "truncate_prompt_tokens": 300}, "input", "over 256"),
        ("/v1/embeddings", {"input": []}, "input", "empty"),
        ("/v1/embeddings", {"input": [[10**6]]}, "input", "token id"),
        ("/v1/embeddings", {"input": [-1]}, "input", "whole number"),
        ("/v1/embeddings", {"input": ["a", 1]}, "input", "input["),
        ("/v1/embeddings", {}, "input", "either input or messages"),
        ("/v1/embeddings", {"input": [""] * (limits.CHOICES + 1)}, "input", "2048"),
        ("/v1/embeddings", {"input": "a", "dimensions": 385}, "dimensions", "have 384"),
        ("/v1/embeddings", {"input": "a", "dimensions": 0}, "dimensions", "from 1"),
        ("/v1/embeddings", {"input": "a", "embed_dtype": "fp8_e4m3"}, "embed_dtype", "support"),
        ("/pooling", {"input": "a", "task": "classify"}, "task", "Choose from embed"),
        ("/pooling", {"input": [[5] * 256] * 64, "task": "token_embed"}, "input", "request needs"),
        ("/score", {"text_1": "a"}, "documents", "exactly one of"),
        ("/score", {"text_1": ["a", "b"], "text_2": ["c"]}, "text_1", "one for each"),
        ("/score", {"text_1": "a", "text_2": LONG}, "text_2", "maximum context length"),
        ("/rerank", {"query": LONG * 8, "documents": ["a"] * 2048}, "query", "pairs have over"),
        ("/rerank", {"query": "a", "documents": []}, "documents", "empty"),
        ("/rerank", {"query": "a", "documents": "b", "top_n": -1}, "top_n", "top_n"),
        ("/rerank", {"query": "a", "documents": "b", "instruction": "c"}, "instruction", "templ"),
    ],
)
def test_a_bad_request_is_refused_by_its_field(embedder, path, body, param, words):
    status, answer = embedder.ask(path, body)
    assert (status, answer["error"]["param"]) == (400, param), answer
    assert words in answer["error"]["message"]
    eventually(embedder.idle)


@pytest.mark.exhaustive
@pytest.mark.parametrize("path", ["/v1/embeddings", "/pooling", "/score", "/rerank"])
def test_schemathesis_finds_no_server_error(embedder, path):
    from server.test_bad_requests import document, fuzz

    before = embed(embedder, TEXTS).data
    assert 400 in fuzz(embedder, document(embedder)[path]["POST"], 100)
    assert embed(embedder, TEXTS).data == before
    eventually(embedder.idle)


def test_a_route_that_the_model_cannot_serve_says_which_it_can(embedder, tiny_server):
    with pytest.raises(openai.NotFoundError, match="It serves /v1/embeddings, /score, /rerank"):
        embedder.chat()
    assert "It serves /v1/embeddings" in embedder.ask("/classify", {})[1]["error"]["message"]
    assert "/v1/completions" not in embedder.ask("/openapi.json")[1]["paths"]
    with pytest.raises(openai.NotFoundError, match=r"It serves /v1/completions.*--runner pooling"):
        embed(tiny_server, "a")


def test_many_texts_let_one_pass_and_are_freed_if_their_client_leaves(embedder):
    body = {"input": ["a " * 254] * 1000}
    with closing(embedder.open("POST", "/v1/embeddings", body)):
        eventually(lambda: embedder.metric("num_requests_waiting"))
        assert embed(embedder, "a").data
        assert embedder.metric("num_requests_waiting")
    eventually(embedder.idle)
    assert embedder.metric("request_success_total", finished_reason="abort") > 0


@pytest.mark.exhaustive
def test_a_cross_encoder_agrees_with_sentence_transformers():
    import torch
    from sentence_transformers import CrossEncoder

    query, documents = "Où est Paris? 巴黎", [*TEXTS, LONG]
    oracle, pairs = CrossEncoder(MARCO, device="cpu"), [(query, each) for each in documents]
    with Server(MARCO, *FLAGS) as server:
        body = {"text_1": query, "text_2": documents, "truncate_prompt_tokens": -1}
        for fields, function in ({}, None), ({"use_activation": False}, torch.nn.Identity()):
            found = [each["score"] for each in server.ask("/v1/score", body | fields)[1]["data"]]
            np.testing.assert_allclose(
                found, oracle.predict(pairs, activation_fn=function), atol=1e-4
            )


def test_a_batch_may_classify(tmp_path):
    head, labels = "ForSequenceClassification", {0: "bad", 1: "fair", 2: "good"}
    model = save_model(tmp_path / "model", "bert", head, id2label=labels)
    lines = [
        {"custom_id": at, "url": url, "body": {"input": ["token_20 token_30"]}}
        for at, url in enumerate(["/classify", "/v1/embeddings"])
    ]
    (tmp_path / "in").write_text("\n".join(map(json.dumps, lines)))
    done = run("run-batch", model, *FLAGS, "-i", tmp_path / "in", "-o", tmp_path / "out")
    assert done.returncode == 0, done.stderr
    good, bad = map(json.loads, (tmp_path / "out").read_text().splitlines())
    odds = np.exp(transformers_rows(model, [CLS, 20, 30, SEP], head))
    [result] = good["response"]["body"]["data"]
    assert (result["label"], result["num_classes"]) == (labels[odds.argmax()], 3)
    np.testing.assert_allclose(result["probs"], odds / odds.sum(), atol=1e-5)
    assert "It serves /classify, /pooling" in bad["error"]["message"]


@pytest.mark.parametrize(
    ("flags", "requests"),
    [
        ("--backend openai-embeddings --random-batch-size 2", 3),
        ("--backend vllm-rerank --dataset-name random-rerank --random-batch-size 3", 2),
    ],
)
def test_the_benchmark_sends_texts(embedder, tmp_path, monkeypatch, flags, requests):
    from octavo.cli.main import main

    monkeypatch.setenv("OPENAI_API_KEY", "k")
    words = f"bench serve --base-url {embedder.url} --num-prompts 6 --input-len 20 {flags}".split()
    assert main([*words, "--save-result", "--result-filename", str(tmp_path / "out")]) == 0
    saved = json.loads((tmp_path / "out").read_text())
    assert (saved["completed"], saved["failed"]) == (requests, 0)
    assert saved["total_input_tokens"] == pytest.approx(100, rel=0.3)
    assert saved["mean_e2el_ms"] > 0
    assert not {"mean_ttft_ms", "output_throughput"} & saved.keys()
