"""`LLM.embed`, `encode`, `classify` and `score`, and `AsyncLLM.encode`."""

import asyncio
import itertools
import threading

import numpy as np
import pytest
from pooling.rig import CLS, SEP, save_model, transformers_rows
from support import greedy, load

import octavo
from octavo import AsyncEngineArgs, AsyncLLM, OctavoError, PoolingParams

FLAGS = {"device": "cpu", "dtype": "float32", "max_model_len": 32}
MEAN = {"pooler_config": {"pooling_type": "MEAN", "use_activation": True}}
SCORER = "ForSequenceClassification"
TEMPLATE = (
    "token_9 {% for m in messages %}{{ {'query': 'token_7', 'document': 'token_8'}[m.role] }} "
    "{{ m.content }} {% endfor %}token_20 token_21"
)


def prompts(*lengths):
    """No word begins as the padding token does, which is found within words too."""
    random = np.random.default_rng(0)
    return [random.integers(20, 100, length).tolist() for length in lengths]


def words(tokens):
    return " ".join(f"token_{each}" for each in tokens)


def unit(vector):
    return vector / np.linalg.norm(vector)


def sigmoid(logits):
    return 1 / (1 + np.exp(-logits[0]))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("embedder"))


@pytest.fixture(scope="module")
def embedder(folder):
    with load(folder, **FLAGS, **MEAN) as llm:
        yield llm


def mean(folder, tokens):
    return transformers_rows(folder, [CLS, *tokens, SEP]).mean(axis=0)


def test_many_texts_come_back_in_order(embedder, folder):
    given = prompts(*(1 + at % 7 for at in range(10)))
    outputs = embedder.embed([words(given[at % 10]) for at in range(320)], use_tqdm=False)
    assert all(isinstance(each, octavo.EmbeddingRequestOutput) for each in outputs)
    assert [each.prompt_token_ids for each in outputs] == [[CLS, *t, SEP] for t in given] * 32
    wanted = [unit(mean(folder, tokens)) for tokens in given] * 32
    np.testing.assert_allclose([each.outputs.embedding for each in outputs], wanted, atol=1e-5)


def test_later_texts_are_tokenized_while_the_model_runs(embedder, monkeypatch):
    """The first step and the second call of the tokenizer each wait for the other."""
    meeting = threading.Barrier(2, timeout=60)

    def meet_in(owner, name, call):
        real, calls = getattr(owner, name), itertools.count()

        def wrapper(*arguments):
            if next(calls) == call:
                meeting.wait()
                met.append(name)
            return real(*arguments)

        monkeypatch.setattr(owner, name, wrapper)

    met = []
    meet_in(embedder._offline.engine.backend, "encode", 0)
    meet_in(embedder._offline.frontend.tokenizer, "encode_short", 1)
    assert len(embedder.embed(["token_5"] * 100)) == 100
    assert sorted(met) == ["encode", "encode_short"]


def test_no_texts_give_no_results(embedder):
    assert embedder.embed([]) == []


def test_each_prompt_may_have_its_own_form_and_parameters(embedder, folder):
    [tokens] = prompts(5)
    whole, ids = mean(folder, tokens), [CLS, *tokens, SEP]
    params = [PoolingParams(dimensions=8), PoolingParams(use_activation=False), PoolingParams()]
    given = [ids, {"prompt": words(tokens)}, {"prompt_token_ids": ids, "cache_salt": "a"}]
    outputs = embedder.embed(given, pooling_params=params)
    for output, wanted in zip(outputs, [unit(whole[:8]), whole, unit(whole)], strict=True):
        np.testing.assert_allclose(output.outputs.embedding, wanted, atol=1e-5)
    [rows] = embedder.encode(ids, params[1], pooling_task="token_embed")
    np.testing.assert_allclose(rows.outputs.data, transformers_rows(folder, ids), atol=1e-4)


def test_a_text_may_fill_the_context_and_is_cut_only_if_asked(embedder):
    [tokens] = prompts(31)

    def ids(prompt, **settings):
        return embedder.embed(prompt, **settings)[0].prompt_token_ids

    assert len(ids(words(tokens[:30]))) == 32
    for prompt in (words(tokens), [*tokens, 5, 5], words(tokens * 5000)):
        with pytest.raises(OctavoError, match=r"index 400.*context length is 32.*truncate_prompt"):
            embedder.embed(["token_5"] * 400 + [prompt])
    assert ids(words(tokens * 5000), truncate_prompt_tokens=-1) == [CLS, *tokens[:30], SEP]
    left = {"truncation": True, "max_length": 5, "truncation_side": "left"}
    assert ids(words(tokens), tokenization_kwargs=left) == [CLS, *tokens[-3:], SEP]
    assert ids(tokens, pooling_params=PoolingParams(truncate_prompt_tokens=4)) == tokens[:4]
    assert ids("") == [CLS, SEP]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda llm: llm.generate("token_5", greedy()), r"generate\(\). It serves embed\(\), sc"),
        (lambda llm: llm.chat([{"role": "user", "content": "a"}]), r"It serves embed\(\)"),
        (lambda llm: llm.classify("token_5"), r"cannot serve classify\(\)"),
        (lambda llm: llm.encode("a", pooling_task="classify"), "Choose from embed, token_embed"),
        (lambda llm: llm.encode("a", pooling_task="embd"), "did you mean embed"),
        (lambda llm: llm.embed("a", PoolingParams(dimensions=89)), "embeddings have 88"),
        (lambda llm: llm.embed("a", greedy()), "expected PoolingParams"),
        (lambda llm: llm.embed("a", [PoolingParams()] * 2), "2 items for 1 prompts"),
        (lambda llm: llm.embed("a", truncate_prompt_tokens=0), "cannot be 0"),
        (lambda llm: llm.embed("a", truncate_prompt_tokens=1), "room for 2 special tokens"),
        (lambda llm: llm.embed("a", tokenization_kwargs={"padding": 1}), "cannot have 'padding'"),
        (lambda llm: llm.embed([[]]), "empty"),
        (lambda llm: llm.embed([[999]]), "token id 999"),
        (lambda llm: llm.embed(["a", None]), "must be text"),
        (lambda llm: llm.embed(b"a"), "must be text"),
        (lambda llm: llm.embed("\ud800"), "lone surrogate"),
        (lambda llm: llm.score(["a", "b"], ["a"] * 3), "data_1 has 2 texts, and data_2 has 3"),
        (lambda llm: llm.score("a", []), "data_2 is empty"),
        (lambda llm: llm.score("a", "b", chat_template="c"), "scores without a template"),
    ],
)
def test_a_bad_call_is_refused_and_leaves_no_work(embedder, call, message):
    with pytest.raises(OctavoError, match=message):
        call(embedder)
    assert len(embedder.embed("token_5")) == 1


def test_a_model_that_generates_says_how_to_pool(random_model):
    with load(random_model()) as llm, pytest.raises(OctavoError, match="--runner pooling"):
        llm.embed("token_5")


def test_an_embedder_scores_by_cosine(embedder, folder):
    query, *documents = prompts(3, 4, 9)
    wanted = [unit(mean(folder, query)) @ unit(mean(folder, each)) for each in [*documents, query]]
    for params in (None, [PoolingParams(use_activation=False), None, None]):
        texts = [*map(words, documents), words(query)]
        outputs = embedder.score(words(query), texts, pooling_params=params)
        np.testing.assert_allclose([each.outputs.score for each in outputs], wanted, atol=1e-5)


def test_a_cross_encoder_takes_pairs_with_their_types(tmp_path):
    folder = save_model(tmp_path, "bert", SCORER, num_labels=1)
    query, document = prompts(3, 40)
    ids = [CLS, *query, SEP, *document[:26], SEP]
    logit = transformers_rows(folder, ids, SCORER, token_type_ids=[0] * 5 + [1] * 27)
    with load(folder, **FLAGS) as llm:
        with pytest.raises(OctavoError, match=r"pair at index 1 .*maximum context length"):
            llm.score(words(query), ["token_5", words(document)])
        params = [PoolingParams(), PoolingParams(use_activation=False)]
        pairs = [words(query)] * 2, [words(document)] * 2
        outputs = llm.score(*pairs, pooling_params=params, truncate_prompt_tokens=-1)
    assert outputs[0].prompt_token_ids == ids
    found = [each.outputs.score for each in outputs]
    np.testing.assert_allclose(found, [sigmoid(logit), logit[0]], atol=1e-4)


def test_a_classifier_of_several_labels_gives_no_score(tmp_path):
    folder, [tokens] = save_model(tmp_path, "roberta", SCORER, num_labels=3), prompts(6)
    odds = np.exp(transformers_rows(folder, [CLS, *tokens, SEP], SCORER))
    with load(folder, **FLAGS) as llm:
        [output] = llm.classify(words(tokens))
        with pytest.raises(OctavoError, match="one label"):
            llm.score("a", "b")
    assert output.outputs.num_classes == 3
    np.testing.assert_allclose(output.outputs.probs, odds / odds.sum(), atol=1e-5)


def test_a_decoder_scores_through_a_template_whose_end_no_cut_takes(tmp_path):
    folder = save_model(tmp_path, "qwen3", SCORER, num_labels=1)
    query, document = prompts(3, 12)
    pair = words(query) + " ", words(document)
    with load(folder, **FLAGS) as llm:
        [plain] = llm.score(*pair)
        [whole] = llm.score(*pair, chat_template=TEMPLATE)
        [cut] = llm.score(*pair, chat_template=TEMPLATE, truncate_prompt_tokens=12)
    assert plain.prompt_token_ids == query + document
    assert whole.prompt_token_ids == [9, 7, *query, 8, *document, 20, 21]
    assert cut.prompt_token_ids == [9, 7, *query, 8, *document[:4], 20, 21]
    logit = transformers_rows(folder, cut.prompt_token_ids, SCORER)
    assert cut.outputs.score == pytest.approx(sigmoid(logit), abs=1e-4)


def test_an_async_engine_pools_alike(embedder, folder):
    engine = AsyncLLM(AsyncEngineArgs(folder, **FLAGS, **MEAN))
    texts = list(map(words, prompts(3, 9, 40)))

    async def one(text, **settings):
        outputs = engine.encode(text, PoolingParams(dimensions=7), "id", **settings)
        [output] = [each async for each in outputs]
        assert (output.request_id, output.finished) == ("id", True)
        return output.outputs.data

    async def work():
        with pytest.raises(OctavoError, match="maximum context length"):
            await one(texts[-1])
        with pytest.raises(OctavoError, match="It serves embed"):
            await anext(engine.generate("token_5", greedy(), "id"))
        aborted = asyncio.create_task(one(texts[0]))
        await asyncio.sleep(0)
        await engine.abort("id")
        with pytest.raises(OctavoError, match="aborted"):
            await aborted
        return await asyncio.gather(*(one(each, truncate_prompt_tokens=-1) for each in texts))

    try:
        found = asyncio.run(asyncio.wait_for(work(), 120))
        assert engine.get_num_unfinished_requests() == 0
    finally:
        engine.shutdown()
    wanted = embedder.embed(texts, PoolingParams(dimensions=7), truncate_prompt_tokens=-1)
    np.testing.assert_allclose(found, [each.outputs.embedding for each in wanted], atol=1e-6)
