import pytest
from support import greedy

from octavo import LLM
from octavo.distributed import local
from octavo.engine.start import start_engine
from octavo.planning.prepare import prepare
from octavo.spec.batch import NULL_BLOCK, SamplingMetadata
from octavo.spec.options import EngineOptions

RANDOM = {"load_format": "dummy", "skip_tokenizer_init": True}


@pytest.fixture
def batches(monkeypatch):
    """Every batch that a back end is given."""
    seen, load = [], local.load

    def spying(*arguments, **keywords):
        backend = load(*arguments, **keywords)
        submit = backend.submit
        backend.submit = lambda batch: seen.append(batch) or submit(batch)
        return backend

    monkeypatch.setattr(local, "load", spying)
    return seen


def start(folder, **flags):
    options = EngineOptions(model=folder, **RANDOM | flags)
    return start_engine(options, *prepare(options))


def test_prefill_decode_and_a_prefix_hit_run_before_the_engine_is_ready(model, batches):
    engine = start(model("tiny"), num_gpu_blocks_override=100)
    [prefill], [decode], [hit] = (batch.segments for batch in batches)
    assert (prefill.start, prefill.length) == (0, 16)
    assert (decode.start, decode.length) == (16, 1)
    assert isinstance(batches[1].logits_requests[0].target, SamplingMetadata)
    assert hit.start == 16
    assert hit.block_tables[0][0] == prefill.block_tables[0][0]
    assert hit.block_tables[0][1] != decode.block_tables[0][1]
    assert not engine.busy
    assert engine.scheduler.pool.free == 100


@pytest.mark.parametrize("device", ["cpu", "reference"])
@pytest.mark.parametrize(
    "flags",
    [
        {"num_gpu_blocks_override": 1},
        {"num_gpu_blocks_override": 2},
        {"max_model_len": 2},
        {"max_model_len": 17},
        {"max_num_batched_tokens": 1},
        {"block_size": 4096},
        {"max_model_len": 3, "max_num_batched_tokens": 3, "enable_chunked_prefill": False},
    ],
    ids=str,
)
def test_warm_up_is_small_and_stays_within_any_plan(model, batches, device, flags):
    plan = start(model("tiny"), device=device, **{"num_gpu_blocks_override": 8} | flags).plan
    assert 0 < sum(len(batch.tokens) for batch in batches) < 40
    for batch in batches:
        [segment] = batch.segments
        assert len(batch.tokens) <= plan.max_num_batched_tokens
        assert segment.start + segment.length <= plan.max_model_len
        assert all(NULL_BLOCK < block <= min(plan.blocks, 3) for block in segment.block_tables[0])


def test_warm_up_leaves_no_trace_in_answers(model, monkeypatch):
    def answer():
        with LLM(model("tiny"), num_gpu_blocks_override=8, **RANDOM) as llm:
            params = greedy(4, logprobs=2)
            params.temperature = 1.0
            [output] = llm.generate([0] * 40, params)
        return output.num_cached_tokens, output.outputs[0].token_ids, output.outputs[0].logprobs

    warm = answer()
    monkeypatch.setattr("octavo.engine.start.warm_up", lambda plan, backend: None)
    assert warm == answer()
    assert warm[0] == 0


def test_a_forced_tiny_pool_cuts_the_length_and_starts(model):
    engine = start(model("gpt2", n_layer=1, vocab_size=100), num_gpu_blocks_override=8)
    assert (engine.plan.max_model_len, engine.scheduler.pool.free) == (128, 8)
    assert engine.backend.cache_report().blocks == 9
