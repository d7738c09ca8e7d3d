"""A hit in a tier gives the bits that computing does."""

import os
from dataclasses import replace

import pytest
from models.matrix import MODELS
from ranks.rig import offline
from support import FORMATS, greedy, random_tokens
from tiers.rig import PROMPT, ask, once, start

from octavo import llm as api
from octavo.engine.offline import OfflineEngine
from octavo.kv_cache import disk, tiers
from octavo.kv_cache.store import FILE

slow = pytest.mark.exhaustive
WINDOWS, STATES, LATENTS = "gemma2", "qwen3_5_text", "deepseek_v3"
_QUICK = [("llama", "bfloat16"), ("llama", "int4"), (WINDOWS, "int4"), (STATES, "int8")]
_QUICK += [(LATENTS, "fp8_e4m3")]
_OTHERS = [("llama", each) for each in FORMATS]
_OTHERS += [(name, each) for name in (WINDOWS, STATES, LATENTS) for each in ("bfloat16", "int4")]
_OTHERS += [(name, "int4") for name in ("mistral", "nemotron_h", "lfm2", "gemma4_text", "gpt2")]
CASES = [*_QUICK, *(pytest.param(*each, marks=slow) for each in _OTHERS if each not in _QUICK)]


@pytest.fixture
def model(random_model, name):
    return random_model(MODELS[name][0], **MODELS[name][1])


def _survives_a_restart(model, folder, **flags):
    """The second engine has another size. A chat's next turn hits the answer too."""
    with start(model, folder, **flags) as llm:
        cold, first = ask(llm, count=70)
        turn = [*PROMPT, *first[0], 1, 2, 3]
    with start(model, **flags) as llm:
        _, second = ask(llm, turn)
    other = {"kv_cache_memory_bytes": "9M", "max_num_batched_tokens": 37, "max_model_len": 300}
    with start(model, folder, **flags | other) as llm:
        assert (cold, ask(llm, count=70)) == (0, (192, first))
    hit, answer = once(model, folder, turn, **flags | other)
    assert (hit >= 240, answer) == (True, second)


@pytest.mark.parametrize(("name", "format"), CASES)
def test_after_a_restart(model, format, tmp_path):
    _survives_a_restart(model, tmp_path, kv_cache_dtype=format)


@pytest.mark.parametrize(
    ("name", "tp", "pp", "format"),
    [
        pytest.param("llama", 2, 1, "int4", marks=slow),
        pytest.param(WINDOWS, 1, 3, "int4", marks=slow),
        pytest.param(STATES, 2, 2, "int8", marks=slow),
        (STATES, 1, 2, "int8"),
    ],
)
def test_with_ranks(model, tmp_path, tp, pp, format):
    flags = {"tensor_parallel_size": tp, "pipeline_parallel_size": pp, "kv_cache_dtype": format}
    cold, answer = once(model, tmp_path, **flags)
    assert (cold, once(model, tmp_path, **flags)) == (0, (192, answer))


def on_ray(model, folder):
    flags = {"distributed_executor_backend": "ray", "pipeline_parallel_size": 2}
    with start(model, folder, **flags) as llm:  # which keeps Ray up
        cold, answer = once(model, folder, **flags)
        assert (cold, once(model, folder, **flags)) == (0, (192, answer))
        assert ask(llm) == (192, answer)


@slow
@pytest.mark.parametrize("name", ["llama"])
def test_under_ray(model, tmp_path):
    offline(on_ray, model, tmp_path)


@pytest.fixture
def _offloading(monkeypatch):
    """As on an accelerator."""

    class Offloading(OfflineEngine):
        def start(self):
            self.plan = replace(self.plan, offload_bytes=2**26)
            super().start()

    monkeypatch.setattr(api, "OfflineEngine", Offloading)


@pytest.mark.parametrize("tier", ["host", "disk"])
@pytest.mark.parametrize(("name", "format"), [(WINDOWS, "int4"), (STATES, "bfloat16")])
def test_after_an_eviction(model, format, tier, tmp_path, request, monkeypatch):
    """From a cache that holds one prompt, and with reads of a block at a time."""
    if tier == "host":
        request.getfixturevalue("_offloading")
    monkeypatch.setattr(tiers, "FETCH_BYTES", 1)
    prompts, params = [random_tokens(200, seed) for seed in range(4)], greedy(3, logprobs=0)
    flags = {"num_gpu_blocks_override": 15, "num_state_slots": 3, "max_model_len": 224}
    with start(model, tmp_path if tier == "disk" else None, kv_cache_dtype=format, **flags) as llm:
        before, after = (llm.generate(prompts, params, use_tqdm=False) for _ in range(2))
        assert [each.num_cached_tokens for each in before + after] == [0] * 4 + [192] * 4
        assert [each.outputs for each in before] == [each.outputs for each in after]
        llm.reset_prefix_cache()
        assert [ask(llm, each)[0] for each in prompts] == [0] * 4


@pytest.mark.parametrize("name", [STATES])
def test_a_branch_off_a_stored_prompt_is_kept_for_the_next(model, tmp_path):
    prompts = [PROMPT[:130] + random_tokens(70, seed) for seed in (1, 2, 3)]
    hits, answers = zip(*(once(model, tmp_path, each) for each in prompts), strict=True)
    assert (hits, answers[2]) == ((0, 0, 128), once(model, None, prompts[2])[1])


@pytest.mark.parametrize("name", ["llama"])
def test_a_folder_too_small_for_a_prompt_keeps_its_start(model, tmp_path, monkeypatch):
    """And closing writes what had found no room in the queue."""
    monkeypatch.setattr(disk, "QUEUE_BYTES", 1)
    flags = {"kv_cache_dir_size": "1M", "kv_cache_dtype": "float32", "max_model_len": 1024}
    prompt = random_tokens(1000)
    cold, answer = once(model, tmp_path, prompt, **flags)
    for _ in range(2):
        hit, again = once(model, tmp_path, prompt, **flags)
        assert (cold, 200 < hit < 992, again) == (0, True, answer)
        assert (tmp_path / FILE).stat().st_size <= 2**20


@pytest.mark.parametrize("name", ["llama"])
def test_damage_costs_only_the_hit(model, tmp_path):
    _, answer = once(model, tmp_path)
    with (tmp_path / FILE).open("r+b") as file:
        file.seek(-2000, os.SEEK_END)
        file.write(b"\xff" * 1000)
    hit, again = once(model, tmp_path)
    assert (hit < 192, again) == (True, answer)
    with start(model, tmp_path) as llm:
        os.truncate(tmp_path / FILE, 50_000)
        assert ask(llm) == (0, answer)
    assert once(model, tmp_path) == (192, answer)


@pytest.mark.parametrize("name", ["llama"])
def test_a_step_that_is_cut_off_stores_no_block_that_it_never_wrote(model, tmp_path):
    _, answer = once(model, None)

    def interrupt(batch):
        llm.close()  # as SIGTERM would
        raise KeyboardInterrupt

    llm = start(model, tmp_path, max_num_batched_tokens=256)
    llm._offline.engine.backend.submit = interrupt
    with pytest.raises(KeyboardInterrupt):
        ask(llm)
    assert once(model, tmp_path) == (0, answer)


@pytest.mark.parametrize("name", ["llama"])
def test_a_decoder_that_pools(model, tmp_path):
    def embed():
        with start(model, tmp_path, convert="embed") as llm:
            [output] = llm.embed([PROMPT], use_tqdm=False)
        return output.num_cached_tokens, output.outputs.embedding

    cold, embedding = embed()
    assert (cold, embed()) == (0, (192, embedding))
