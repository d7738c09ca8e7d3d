"""Sampling parameters and bad requests, through the Python API."""

import math
import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import GPT2, answer_scores, edit_json, greedy, load, random_tokens

from octavo import OctavoError, SamplingParams
from octavo.sampling_params import StructuredOutputsParams

COUNTING = "1, 2, 3, 4,"


def answer(llm, prompt, params):
    return llm.generate(prompt, params)[0].outputs[0]


def stream(llm, prompt, params):
    """The text so far, after each token."""
    offline_engine = llm._offline
    return [
        choice.text for _, choice in offline_engine.run([offline_engine.accept(prompt, params)])
    ]


def test_a_stop_string_across_tokens_is_never_shown(gpt2):
    params = greedy(20, stop=["6, 7"])
    choice = answer(gpt2, COUNTING, params)
    assert (choice.text, choice.finish_reason, choice.stop_reason) == (" 5, ", "stop", "6, 7")
    assert stream(gpt2, COUNTING, params) == [" 5", " 5,", " 5, ", " 5, ", " 5, "]
    kept = greedy(20, stop="6, 7", include_stop_str_in_output=True)
    assert answer(gpt2, COUNTING, kept).text == " 5, 6, 7"
    assert answer(gpt2, COUNTING, greedy(4, stop="6, 7")).text == " 5, 6,"


@pytest.mark.parametrize("count", range(1, 9))
def test_half_a_character_waits_for_the_rest(gpt2, count):
    prompt = "😀" * 10
    choice, texts = answer(gpt2, prompt, greedy(count)), stream(gpt2, prompt, greedy(count))
    assert texts[-1] == choice.text == gpt2.get_tokenizer().decode(choice.token_ids)
    assert all(choice.text.startswith(text) and "\ufffd" not in text for text in texts[:-1])
    assert "\ufffd" not in choice.text[:-1]


def test_the_last_position_of_the_context_is_usable(gpt2):
    choice = answer(gpt2, {"prompt_token_ids": [15] * 1023}, greedy(1))
    assert (len(choice.token_ids), choice.finish_reason) == (1, "length")
    with pytest.raises(OctavoError, match=r"1024 tokens.*1024 tokens"):
        gpt2.generate({"prompt_token_ids": [15] * 1024}, greedy(1))
    assert len(answer(gpt2, [15] * 1020, greedy(None, ignore_eos=True)).token_ids) == 4


def test_a_prompt_beyond_the_cache_is_refused_with_the_capacity():
    llm = load(GPT2, num_gpu_blocks_override=8, block_size=16)
    with pytest.raises(OctavoError, match=r"300 tokens.*128 tokens, the capacity"):
        llm.generate([[15] * 300, COUNTING], greedy(2))
    assert answer(llm, COUNTING, greedy(2)).text == " 5,"


def test_seeded_choices_differ_and_repeat_under_load(gpt2):
    params = SamplingParams(n=4, seed=7, temperature=1, stop=["."], max_tokens=20)
    alone = gpt2.generate("Once upon a time", params)[0].outputs
    noise = SamplingParams(n=2)
    crowded = gpt2.generate(["A", "Once upon a time", "B"], [noise, params, noise])[1].outputs
    assert alone == crowded
    assert [choice.index for choice in alone] == [0, 1, 2, 3]
    assert len({choice.text for choice in alone}) == 4
    assert all(choice.finished() and "." not in choice.text for choice in alone)


def test_unseeded_requests_follow_the_engines_seed(random_model):
    def texts(seed):
        return [x.outputs[0].text for x in load(random_model(), seed=seed).generate([[1], [1]])]

    assert texts(1) == texts(1)
    assert len({*texts(1), *texts(2)}) == 4


@pytest.mark.parametrize(
    "bad",
    [
        {"seed": 10**30},
        {"top_k": 0.5},
        {"temperature": math.nan},
        {"temperature": -1},
        {"top_p": 0},
        {"min_p": math.nan},
        {"n": 0},
        {"max_tokens": 0},
        {"min_tokens": 17},
        {"repetition_penalty": 0},
        {"stop": [""]},
        {"logprobs": 21},
        {"logit_bias": {50257: 1}},
        {"logit_bias": {1: math.nan}},
        {"stop_token_ids": [-1]},
        {"allowed_token_ids": []},
        {"allowed_token_ids": [10**6]},
    ],
    ids=str,
)
def test_a_bad_parameter_is_named(gpt2, bad):
    with pytest.raises(OctavoError, match=next(iter(bad))):
        gpt2.generate(COUNTING, SamplingParams(**bad))


@pytest.mark.parametrize(
    "extreme",
    [{"temperature": 1e-9}, {"top_p": 1e-9}, {"top_p": 1e-99}, {"top_k": 1}, {"min_p": 1}],
)
def test_extreme_parameters_become_greedy(gpt2, extreme):
    expected = answer(gpt2, "The", greedy(6)).text
    assert answer(gpt2, "The", SamplingParams(max_tokens=6, **extreme)).text == expected


def test_a_top_k_beyond_the_vocabulary_is_off(gpt2):
    huge, off = (SamplingParams(seed=1, top_k=k, max_tokens=6) for k in (10**8, -1))
    assert answer(gpt2, "The", huge) == answer(gpt2, "The", off)


@pytest.mark.parametrize("prompts", ["", [], [[]], ["hi", ""], "\ud800", [50257], [1.5], None, {}])
def test_a_bad_prompt_leaves_nothing_queued(gpt2, prompts):
    with pytest.raises(OctavoError, match="prompt"):
        gpt2.generate(prompts)
    assert not gpt2._offline.engine.busy
    assert answer(gpt2, COUNTING, greedy(2)).text == " 5,"


@pytest.mark.parametrize(
    "messages", [[], "hi", [{"content": "hi"}], [{"role": "user", "content": "\ud800"}]], ids=ascii
)
def test_bad_messages_are_refused(smol, messages):
    with pytest.raises(OctavoError, match=r"messages|surrogate"):
        smol.chat(messages)


def test_tokens_can_be_biased_allowed_banned_and_stopped_at(gpt2):
    six, seven = gpt2.get_tokenizer().encode(" 6 7")
    assert answer(gpt2, COUNTING, greedy(2, logit_bias={seven: 100})).text == " 7 7"
    assert set(answer(gpt2, "a", greedy(allowed_token_ids=[six, seven])).token_ids) <= {six, seven}
    assert not answer(gpt2, COUNTING, greedy(bad_words=["5"])).text.startswith(" 5")
    text = answer(gpt2, COUNTING, greedy(bad_words=["5, 6"])).text
    assert text.startswith(" 5,")
    assert "5, 6" not in text
    stopped = answer(gpt2, COUNTING, greedy(stop_token_ids=[six]))
    assert (stopped.text, stopped.stop_reason, stopped.token_ids[-1]) == (" 5,", six, six)


def test_the_end_token_respects_min_tokens_and_ignore_eos(gpt2):
    eager = {"logit_bias": {50256: 100}}
    assert answer(gpt2, "a", greedy(**eager)).token_ids == [50256]
    assert answer(gpt2, "a", greedy(min_tokens=3, **eager)).token_ids.index(50256) == 3
    assert answer(gpt2, "a", greedy(2, ignore_eos=True, **eager)).text == ""
    shown = greedy(2, ignore_eos=True, skip_special_tokens=False, **eager)
    assert answer(gpt2, "a", shown).text == "<|endoftext|>" * 2


def test_the_repetition_penalty_matches_transformers(random_model):
    import torch
    import transformers

    prompt, llm = random_tokens(40), load(random_model(), dtype="float32")
    oracle = transformers.AutoModelForCausalLM.from_pretrained(random_model())
    settings = {"do_sample": False, "max_new_tokens": 30, "repetition_penalty": 1.7}
    expected = oracle.generate(torch.tensor([prompt]), **settings)[0, 40:].tolist()
    assert answer(llm, prompt, greedy(30, repetition_penalty=1.7)).token_ids == expected
    assert answer(llm, prompt, greedy(30)).token_ids != expected


def test_logprobs_come_from_the_raw_logits(gpt2):
    plain = answer(gpt2, COUNTING, greedy(1, logprobs=3)).logprobs[0]
    assert [each.rank for each in plain.values()] == [1, 2, 3]
    assert next(iter(plain.values())).decoded_token == " 5"
    skewed = SamplingParams(max_tokens=2, logprobs=3, temperature=0.1, logit_bias={0: 100})
    choice = answer(gpt2, COUNTING, skewed)
    assert choice.cumulative_logprob == sum(answer_scores(choice))
    assert choice.logprobs[0].pop(0).rank > 3
    assert choice.logprobs[0] == plain


def test_the_generation_config_gives_defaults_and_end_tokens(random_model, tmp_path):
    model = shutil.copytree(random_model(), tmp_path / "model")
    edit_json(model / "generation_config.json", temperature=0.6, eos_token_id=[3, 4])
    llm = load(model, override_generation_config={"top_k": 5})
    assert llm.get_default_sampling_params() == SamplingParams(temperature=0.6, top_k=5)
    assert answer(llm, [1], greedy(logit_bias={4: 100})).token_ids == [4]
    assert load(model, generation_config="vllm").get_default_sampling_params() == SamplingParams()


def test_an_interrupted_step_leaves_no_unwritten_block_to_hit(random_model, monkeypatch):
    llm, prompt = load(random_model()), random_tokens(100)

    def interrupt(batch):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(llm._offline.engine.backend, "submit", interrupt)
        with pytest.raises(KeyboardInterrupt):
            llm.generate(prompt)
    assert answer(llm, prompt, greedy()) == answer(load(random_model()), prompt, greedy())


def test_threads_may_share_an_llm(random_model):
    llm, prompts = load(random_model()), [random_tokens(30, seed) for seed in range(8)]
    with ThreadPoolExecutor(4) as threads:
        choices = list(threads.map(lambda prompt: answer(llm, prompt, greedy(30)), prompts))
    assert choices == [each.outputs[0] for each in llm.generate(prompts, greedy(30))]


def status_of_a_fork(work):
    """0 if the work gives True in the child, and 2 if it is refused for being there."""
    if not (child := os.fork()):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(60)
        try:
            os._exit(not work())
        except OctavoError as error:
            os._exit(2 + ("Fork between calls" not in str(error)))
        finally:
            os._exit(4)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("stage", ["blank", "submit"], ids=["checking", "stepping"])
def test_a_fork_is_refused_in_a_call_and_answered_between_calls(random_model, monkeypatch, stage):
    llm = load(random_model())
    offline, expected = llm._offline, answer(llm, [1, 2], greedy())
    owner = offline.engine.backend if stage == "submit" else offline.frontend.input_processor
    work, began, go_on = getattr(owner, stage), threading.Event(), threading.Event()

    def answers():
        return answer(llm, [1, 2], greedy()) == expected

    def held_up(argument):
        began.set()
        go_on.wait()
        return work(argument)

    monkeypatch.setattr(owner, stage, held_up)
    with ThreadPoolExecutor(1) as threads:
        generating = threads.submit(answers)
        began.wait()
        status = status_of_a_fork(answers)
        go_on.set()
    assert (status, generating.result(), status_of_a_fork(answers)) == (2, True, 0)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_does_not_wait_for_a_grammar_that_its_parent_works_on(gpt2):
    params = SamplingParams(structured_outputs=StructuredOutputsParams(choice=["ebb tide"]))
    compiled = gpt2._offline.accept("a", params).request.grammar.compiled
    with compiled._lock:
        assert status_of_a_fork(lambda: answer(gpt2, "a", params).text == "ebb tide") == 0


def test_the_prefix_cache_can_be_reset_and_the_model_closed(random_model):
    with load(random_model()) as llm:
        hits = [llm.generate([1] * 40)[0].num_cached_tokens for _ in range(2)]
        llm.reset_prefix_cache()
        assert [*hits, llm.generate([1] * 40)[0].num_cached_tokens] == [0, 32, 0]
    with pytest.raises(OctavoError, match="closed"):
        llm.generate([1])
