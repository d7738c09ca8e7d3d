"""Load changes no bit of a pooled result."""

import shutil

import numpy as np
import pytest
import tokenizers
from pooling.rig import (
    assert_close,
    events,
    pool,
    prompts,
    requests,
    slow,
    start,
    transformers_rows,
)
from safetensors.numpy import load_file, save_file
from support import greedy, load
from weights.made import FIXTURES, NAMES, expected, few

from octavo.spec.request import Request
from octavo.spec.sampling import SamplingParams

PROMPTS = prompts(150, 1, 33, 64, 2, 97, 16, 120)
KINDS = ["CLS", "LAST", "MEAN", "ALL"]


def decoder(saved, kind, **flags):
    settings = {"device": "cpu", "pooler_config": {"pooling_type": kind}, "block_size": 16}
    return start(saved("qwen3"), **{"num_gpu_blocks_override": 64} | settings | flags)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("family", "head"), [("bert", ""), ("modernbert", "ForSequenceClassification")]
)
def test_an_encoders_batch_changes_no_bit(saved, family, head, dtype):
    engine = start(saved(family, head), device="cpu", dtype=dtype, max_num_batched_tokens=256)
    alone = [pool(engine, [each])[0] for each in PROMPTS]
    assert_close(pool(engine, PROMPTS), alone, 0)
    assert_close(pool(engine, PROMPTS[::-1]), alone[::-1], 0)


@pytest.mark.parametrize("kind", KINDS)
def test_neither_chunks_nor_hits_change_a_bit(saved, kind):
    wanted = pool(decoder(saved, kind, enable_prefix_caching=False), PROMPTS, use_activation=False)
    rows = transformers_rows(saved("qwen3"), PROMPTS[0])
    own = {"CLS": rows[0], "LAST": rows[-1], "MEAN": rows.mean(axis=0), "ALL": rows}[kind]
    assert_close(wanted[:1], [own])
    engine = decoder(saved, kind, max_num_batched_tokens=23)
    for _ in range(2):
        found = events(engine, PROMPTS, use_activation=False)
        assert_close([each.pooled for each in found], wanted, 0)
    hits = [(len(each) - 1) // 16 * 16 if kind == "LAST" else 0 for each in PROMPTS]
    assert [each.cached_tokens for each in found] == hits


@pytest.mark.parametrize("caching", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_a_preempted_prompt_counts_each_row_once(saved, kind, caching):
    flags = {"max_num_batched_tokens": 40, "max_num_seqs": 1, "enable_prefix_caching": caching}
    engine = decoder(saved, kind, scheduling_policy="priority", **flags)
    long, short = requests(engine, PROMPTS[:3:2])
    engine.add(long)
    found = engine.step() + engine.step()
    engine.add(Request(**vars(short) | {"priority": -1}))
    while engine.busy:
        found += engine.step()
    assert engine.scheduler.preemptions == 1
    assert [each.request_id for each in found] == [short.id, long.id]
    assert_close([found[1].pooled], pool(decoder(saved, kind), PROMPTS[:1]), 0)


def test_an_aborted_request_leaves_nothing(saved):
    engine = decoder(saved, "MEAN", max_num_batched_tokens=40)
    engine.add(*(sent := requests(engine, PROMPTS[:1])))
    assert engine.step() == []
    engine.abort(sent[0].id)
    assert not engine.busy
    assert not engine._pools
    assert engine.scheduler.pool.free == engine.plan.blocks


def test_a_request_to_generate_is_refused(saved):
    engine = start(saved())
    with pytest.raises(ValueError, match="cannot generate"):
        engine.add(Request("a", [5], SamplingParams(), 4, 0))
    assert not engine.busy


@pytest.mark.parametrize("head", ["", "ForSequenceClassification"])
def test_what_is_not_finite_harms_no_other_request(saved, tmp_path, head):
    folder = shutil.copytree(model := saved("bert", head), tmp_path / "m")
    tensors = load_file(model / "model.safetensors")
    next(each for key, each in tensors.items() if "word_embeddings" in key)[3] = np.nan
    save_file(tensors, folder / "model.safetensors")
    engine = start(folder, device="cpu")
    first, broken, last = events(engine, [PROMPTS[2], [7] * 30 + [3] * 30, PROMPTS[4]])
    assert (broken.finish_reason, broken.not_finite, broken.pooled) == ("error", True, None)
    wanted = pool(start(model, device="cpu"), [PROMPTS[2], PROMPTS[4], *PROMPTS])
    assert_close([first.pooled, last.pooled, *pool(engine, PROMPTS)], wanted, 0)


@pytest.mark.parametrize(("method", "cosine"), [("int8", 0.999), ("fp8", 0.98), ("int4", 0.9)])
@pytest.mark.parametrize("family", ["roberta", slow("modernbert")])
def test_weights_are_quantized_at_load(saved, family, method, cosine):
    plain = start(saved(family), pooler_config={"use_activation": True})
    flags = {"quantization": method, "pooler_config": {"use_activation": True}}
    engine = start(saved(family), device="cpu", **flags)
    found = pool(engine, PROMPTS)
    assert_close(found, pool(start(saved(family), **flags), PROMPTS))
    assert all(cosine < a @ b < 1 - 1e-6 for a, b in zip(found, pool(plain, PROMPTS), strict=True))


@pytest.mark.parametrize("name", few(NAMES, NAMES[0]))
def test_a_quantized_checkpoint_scores_by_its_own_head(name, tmp_path):
    """The oracle is the same checkpoint as it generates."""
    folder, tokens = shutil.copytree(FIXTURES / name, tmp_path / "m"), expected(name)["tokens"]
    words = {"no": tokens[0], "yes": tokens[1]}
    tokenizers.Tokenizer(tokenizers.models.WordLevel(words)).save(str(folder / "tokenizer.json"))
    flags = {"kv_cache_dtype": "float32", "kv_cache_memory_bytes": "4M"}
    engine = start(folder, hf_overrides={"classifier_from_token": list(words)}, **flags)
    with load(folder, dtype="float32", skip_tokenizer_init=True, **flags) as llm:
        scores = (
            llm.generate([*tokens, each], greedy(1, prompt_logprobs=0)) for each in words.values()
        )
        no, yes = (out.prompt_logprobs[-1][out.prompt_token_ids[-1]].logprob for [out] in scores)
    assert_close(pool(engine, [tokens], use_activation=False), [[yes - no]])


@pytest.mark.parametrize(
    ("family", "ranks"),
    [
        ("bert", {"tensor_parallel_size": 2}),
        slow("bert", {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}),
        slow("roberta", {"tensor_parallel_size": 4}),
        slow("modernbert", {"tensor_parallel_size": 2}),
        slow("modernbert", {"pipeline_parallel_size": 3}),
        slow("qwen3", {"pipeline_parallel_size": 2}),
    ],
)
def test_ranks_share_a_pooling_model(saved, family, ranks):
    folder = saved(family, "ForSequenceClassification")
    engine = start(folder, device="cpu", max_num_batched_tokens=200, **ranks)
    try:
        found = pool(engine, PROMPTS, use_activation=False, second=1)
    finally:
        engine.close()
    assert_close(found, pool(start(folder), PROMPTS, use_activation=False, second=1))
