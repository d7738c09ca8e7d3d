import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import tokenizers
import transformers
from huggingface_hub import hf_hub_download
from server.harness import TINY, Server
from support import GPT2, SMOL, transformers_score


def pieces(chunks):
    return [chunk.choices[0].text for chunk in chunks]


def test_no_piece_of_a_stop_string_is_sent(gpt2_server):
    whole = gpt2_server.complete("1, 2, 3, 4,", 16, stop=["6, 7"]).choices[0]
    streamed = pieces(gpt2_server.complete("1, 2, 3, 4,", 16, stop=["6, 7"], stream=True))
    assert (whole.text, whole.finish_reason, whole.stop_reason) == (" 5, ", "stop", "6, 7")
    assert "".join(streamed) == " 5, "


@pytest.mark.parametrize("max_tokens", range(1, 9))
def test_a_stream_cuts_no_character(gpt2_server, max_tokens):
    whole = gpt2_server.complete("😀" * 10, max_tokens).choices[0].text
    assert "".join(pieces(gpt2_server.complete("😀" * 10, max_tokens, stream=True))) == whole
    assert whole == "😀" * (max_tokens // 2) + "\ufffd" * (max_tokens % 2)


def test_the_last_place_in_the_context_can_be_filled(gpt2_server):
    with gpt2_server.unharmed():
        answer = gpt2_server.complete([13] * 1023, 1)
        assert (answer.usage.completion_tokens, answer.choices[0].finish_reason) == (1, "length")
        with pytest.raises(openai.BadRequestError, match="1024 tokens"):
            gpt2_server.complete([13] * 1024, 1)


def test_seeded_choices_differ_and_repeat_under_load(gpt2_server):
    fields = {"n": 4, "seed": 7, "temperature": 1, "stop": ["."]}

    def whole():
        return [choice.text for choice in gpt2_server.complete("Once", 24, **fields).choices]

    def streamed():
        texts, ended = [""] * 4, []
        for chunk in gpt2_server.complete("Once", 24, stream=True, **fields):
            (choice,) = chunk.choices
            assert choice.index not in ended
            texts[choice.index] += choice.text
            ended += [choice.index] if choice.finish_reason else []
        assert sorted(ended) == [0, 1, 2, 3]
        return texts

    alone = whole()
    assert len(set(alone)) == 4
    assert streamed() == alone
    with ThreadPoolExecutor(6) as threads:
        for count in range(4):
            threads.submit(gpt2_server.complete, "Noise " * (count + 1), 20, temperature=1)
        loaded = [threads.submit(whole), threads.submit(streamed)]
    assert [each.result() for each in loaded] == [alone, alone]


def test_extreme_parameters_are_refused_or_honoured(gpt2_server):
    greedy = gpt2_server.complete("The sea").choices[0].text
    with gpt2_server.unharmed():
        for name, value in [("seed", 10**30), ("top_k", 0.5), ("temperature", float("nan"))]:
            status, body = gpt2_server.ask("/v1/completions", {"prompt": "The sea", name: value})
            assert (status, body["error"]["param"]) == (400, name)
        assert gpt2_server.complete("The sea", temperature=1, top_k=10**8).choices[0].text
        for fields in [{"temperature": 1e-9}, {"temperature": 1, "top_p": 1e-9}]:
            assert gpt2_server.complete("The sea", **fields).choices[0].text == greedy


def test_empty_and_broken_prompts_leave_nothing_queued(gpt2_server):
    with gpt2_server.unharmed():
        for prompt in ["", [], [[]], ["hi", ""]]:
            with pytest.raises(openai.BadRequestError) as refusal:
                gpt2_server.complete(prompt)
            assert refusal.value.param == "prompt"
        with pytest.raises(openai.BadRequestError) as refusal:
            gpt2_server.chat([])
        assert refusal.value.param == "messages"
        status, body = gpt2_server.ask("/v1/completions", {"prompt": "a\ud800"})
        assert (status, body["error"]["param"]) == (400, "prompt")


def test_batched_prompts_number_their_choices_in_order(gpt2_server):
    texts = ["The sea", "One, two"]
    ids = [gpt2_server.ask("/tokenize", {"prompt": text})[1]["tokens"] for text in texts]
    alone = [gpt2_server.complete(text).choices[0].text for text in texts]
    for prompts in (texts, ids):
        answer = gpt2_server.complete(prompts, n=2)
        assert [choice.index for choice in answer.choices] == [0, 1, 2, 3]
        assert [choice.text for choice in answer.choices] == [alone[0]] * 2 + [alone[1]] * 2
        assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (5, 32)


def test_echo_scores_the_prompt_as_transformers_does(gpt2_server):
    text = "A café 😀 by the sea"
    choice = gpt2_server.complete(text, 0, echo=True, logprobs=2, return_token_ids=True).choices[0]
    logprobs = choice.logprobs
    assert (choice.text, choice.token_ids, logprobs.token_logprobs[0]) == (text, [], None)
    expected = transformers_score(GPT2, choice.prompt_token_ids)
    np.testing.assert_allclose(logprobs.token_logprobs[1:], expected, atol=1e-3)
    assert logprobs.tokens[1:4] == [" café", "bytes:\\x20\\xf0\\x9f\\x98", "bytes:\\x80"]
    assert text[logprobs.text_offset[-1] :] == logprobs.tokens[-1] == " sea"


def test_streamed_logprobs_join_to_the_whole(gpt2_server):
    fields = {"echo": True, "logprobs": 3, "stop": ["6, 7"]}
    whole = gpt2_server.complete("1, 2, 3, 4,", 16, **fields).choices[0]
    chunks = [c.choices[0] for c in gpt2_server.complete("1, 2, 3, 4,", 16, stream=True, **fields)]
    assert "".join(chunk.text for chunk in chunks) == whole.text
    for name, values in whole.logprobs:
        assert [each for chunk in chunks for each in getattr(chunk.logprobs, name)] == values


def test_usage_comes_last_or_with_every_chunk(gpt2_server):
    def usages(**options):
        chunks = gpt2_server.complete("The sea", 4, stream=True, stream_options=options)
        return [chunk.usage and chunk.usage.total_tokens for chunk in chunks]

    assert set(usages()) == {None}
    *others, last = usages(include_usage=True)
    assert (set(others), last) == ({None}, 6)
    counts = usages(include_usage=True, continuous_usage_stats=True)
    assert (counts, counts[-2]) == (sorted(counts), 6)


def test_a_completion_gets_16_tokens_unless_the_context_ends(tiny_server):
    for length, expected in [(4, 16), (60, 4)]:
        _, body = tiny_server.ask("/v1/completions", {"prompt": [9] * length, "ignore_eos": True})
        assert body["usage"]["completion_tokens"] == expected


def test_truncation_keeps_the_end_of_the_prompt(tiny_server):
    for keep, expected in [(3, 3), (-1, 56)]:
        fields = {"truncate_prompt_tokens": keep, "return_token_ids": True, "priority": 2}
        choice = tiny_server.complete(list(range(200)), 8, **fields).choices[0]
        assert choice.prompt_token_ids == list(range(200))[-expected:]


def test_prompt_logprobs_have_vllms_form(gpt2_server):
    first, second = gpt2_server.complete("The sea", prompt_logprobs=0).choices[0].prompt_logprobs
    assert first is None
    assert second["5417"]["decoded_token"] == " sea"


@pytest.fixture(scope="module")
def bos_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bos")
    tokenizer = tokenizers.Tokenizer.from_file(hf_hub_download(SMOL, "tokenizer.json"))
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<|im_start|> $A", special_tokens=[("<|im_start|>", 1)]
    )
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    with Server(*TINY, "--tokenizer", folder) as server:
        yield server


@pytest.mark.parametrize("prompt", ["A café by the sea", "<|im_end|> spelt out", [1, 49, 50]])
def test_offsets_point_into_the_text_whatever_the_tokenizer_adds(bos_server, prompt):
    fields = {"echo": True, "logprobs": 0, "allowed_token_ids": [260, 282]}
    choice = bos_server.complete(prompt, 3, **fields).choices[0]
    tokens, offsets = choice.logprobs.tokens, choice.logprobs.text_offset
    assert tokens[0] == "<|im_start|>"
    cut = [choice.text[a:b] for a, b in itertools.pairwise([*offsets, len(choice.text)])]
    assert cut[1:] == tokens[1:]
    assert "".join(cut) == choice.text
