"""Models whose cache has 8-bit copies and centred keys, against the reference back end."""

from dataclasses import replace

import numpy as np
import pytest
from gpu import rig
from models.matrix import MODELS
from support import answer_scores, greedy, load, prompt_scores, random_tokens
from tpu.rig import case, heads, plan_for, random_statistics

from octavo.spec.batch import Batch, LogitsRequest, Segment

TPU = {"device": "tpu-v6e", "interpret": True, "kv_cache_memory_bytes": "8M"}
FLAGS = {"dtype": "float32", "max_model_len": 160, "max_num_batched_tokens": 16, "max_num_seqs": 2}
FLAGS["block_size"] = 32


def _scores(llm, prompts):
    params = greedy(1, prompt_logprobs=0)
    return np.array([prompt_scores(each) for each in llm.generate(prompts, params)])


@pytest.mark.parametrize(
    ("family", "window", "name", "ranks"),
    [
        case("gemma2", 100, "int4", 2, quick=False),  # with a softcap
        case("gpt_oss", 21, "k=int4,v=fp8_e4m3", 1, quick=False),  # with sinks
        case("gemma4_text", 90, "int4", 1, quick=False),  # layers share caches
        case("deepseek_v3", None, "int4", 1, quick=False),
        case("glm4", None, "k=int8,v=int4", 1, quick=False),  # RoPE turns half, as neighbours
        case("gpt2", None, "int4", 1, quick=False),
    ],
)
def test_a_model_has_the_references_error(random_model, family, window, name, ranks):
    """A value near a tie may get the next code, so they are not the same bits."""
    kind, settings = MODELS[family]
    model = random_model(kind, **settings | ({"sliding_window": window} if window else {}))
    prompts, flags = [random_tokens(150, seed) for seed in (0, 1)], FLAGS | {"kv_cache_dtype": name}
    true, wanted = (_scores(load(model, device="reference", **x), prompts) for x in (FLAGS, flags))
    got = _scores(load(model, tensor_parallel_size=ranks, **flags | TPU), prompts)
    for part in np.s_[:, :80], np.s_[:, 80:96], np.s_[:, 96:]:  # 80 is the first to read 4 bits
        assert np.abs(got - wanted)[part].mean() < np.abs(true - wanted)[part].mean() / 5


@pytest.mark.exhaustive
def test_drafts_and_hits_read_each_key_at_the_same_precision(random_model):
    """The drafts cross a position at which sixteen tokens go from 8 bits to 4."""
    model, flags = random_model(num_hidden_layers=1), FLAGS | {"kv_cache_dtype": "int4"}
    prompt, params = random_tokens(104), greedy(24, logprobs=0, ignore_eos=True)
    [wanted] = load(model, device="reference", **flags).generate(prompt, params)
    drafts = {"method": "suffix", "num_speculative_tokens": 5}
    llm = load(model, speculative_config=drafts, **flags | TPU)
    for hit in (0, 96):  # the first answer drafts the second
        [got] = llm.generate(prompt, params)
        assert got.num_cached_tokens == hit
        assert got.outputs[0].token_ids == wanted.outputs[0].token_ids
        np.testing.assert_allclose(*(answer_scores(x.outputs[0]) for x in (got, wanted)), atol=2e-3)


def test_centres_hold_beyond_the_first_stretch_of_positions():
    """Long and short sequences share a tile. Each has the first's keys wherever it has none."""
    settings = heads(2, 1, 32) | {"hidden_size": 32, "intermediate_size": 32}
    flags = {"kv_cache_dtype": "int4", "dtype": "float32", "block_size": 32, "interpret": True}
    plan = plan_for("tpu-v6e", settings, max_model_len=16500, max_num_seqs=8, **flags)
    rope, random = plan.config.graph.key_rope(0), np.random.default_rng(1)
    statistics = {0: random_statistics(plan.config.specs[0], rope, random)}
    plan = replace(plan, key_statistics=statistics, blocks=40, tiles=plan.tiles._replace(pages=4))
    ours, reference, free = rig.start(plan, "tpu"), rig.start(plan, "reference"), [*range(3, 41)]

    def segment(start, length):
        own = range(start // 32, (start + length - 1) // 32 + 1)
        return Segment(start, length, [[x] * own.start + [free.pop() for _ in own] for x in (1, 2)])

    spans = [(8183, 20), (130, 1), (8240, 1), (16400, 1), (12280, 19), (8191, 1), (200, 3)]
    for segments in [Segment(0, 32, [[1], [2]])], [segment(*each) for each in spans]:
        rows = range(sum(each.length for each in segments))
        batch = Batch(random_tokens(len(rows), 1), segments, [LogitsRequest(x, 0) for x in rows])
        got, wanted = (each.inspect(batch).logits for each in (ours, reference))
        np.testing.assert_allclose(got, wanted, atol=2e-4)  # no rounding here is near a tie
