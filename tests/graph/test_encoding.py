"""Hidden states, encoders, adapters and drafts run alike on every back end."""

import contextlib
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from gpu import rig
from graph import varied
from graph.graphs import varied_config
from graph.test_random_graphs import FLAGS, Threads, seeds
from pooling import rig as pooling
from tpu.conftest import _own_compilation_cache  # noqa: F401

from octavo.backends.cpu import kernels
from octavo.backends.cpu.backend import CpuBackend
from octavo.backends.gpu.executor import GpuBackend
from octavo.backends.gpu.interpreted import Interpreted
from octavo.backends.shards import ShardReader
from octavo.graph.sharding import lower
from octavo.planning.planner import make_plan
from octavo.spec.adapters import NO_ADAPTER, Factors
from octavo.spec.devices import CHIPS, Device
from octavo.spec.options import EngineOptions
from octavo.spec.rank import Rank

CPU = Device("cpu", "cpu", 2**36, 2, "auto")
DEVICES = {"cpu": CPU, "gpu": CHIPS["h100"].device, "tpu": CHIPS["tpu-v6e"].device}


def plan_for(config, device, drafts=0, **flags):
    usual = {"max_model_len": 32, "num_state_slots": varied.STATE_SLOTS}
    flags = FLAGS | usual | {"interpret": not device.is_host} | flags
    plan = make_plan(EngineOptions("random", **flags), config, device)
    return replace(plan, encodes=True, draft_tokens=drafts * bool(config.graph.head))


def check(seed, device, **flags):
    plan = plan_for(varied_config(seed), device, seed % 5, **flags)
    backend = rig.start(plan, device.backend)
    assert backend.cache_report() == (plan.kv_format, plan.blocks + 1, plan.cache_bytes)
    varied.assert_like_the_reference(plan, varied.run(plan, backend))


def test_on_the_cpu():
    sets = kernels.supported()
    for seed in range(60):
        check(seed, replace(CPU, isa=sets[seed % len(sets)]))


@seeds((2,), 24)
def test_on_a_gpu(seed):
    check(seed, DEVICES["gpu"])


@seeds((), 12)
def test_on_a_tpu(seed):
    check(seed, DEVICES["tpu"], tensor_parallel_size=1 + seed % 2)


def on_ranks(seed, device, create, link=Threads):
    config = varied_config(seed)
    sizes = {"tensor_parallel_size": 2, "pipeline_parallel_size": config.most_stages}
    plan = plan_for(config, device, **sizes)
    groups = [([None, None], threading.Barrier(2, timeout=60)) for _ in range(config.most_stages)]
    boxes, backends = [queue.Queue() for _ in range(plan.ranks + 2)], []
    for index in range(plan.ranks):
        communicator = link(index % 2, *groups[index // 2], boxes[index], boxes[index + 2])
        backends.append(backend := create(plan, rank := Rank.of(plan, index, communicator)))
        read = ShardReader(rig.read_random, plan.config, 2, rank.tensor)
        backend.load(lower(plan.config, 2, rank.layers).weights, read)
        backend.allocate(plan)
    with ThreadPoolExecutor(plan.ranks) as pool:
        results = list(pool.map(lambda each: varied.run(plan, each), backends))
    varied.assert_like_the_reference(plan, results[-2])


@seeds(range(9), 30)
def test_on_ranks_of_the_cpu(seed):
    on_ranks(seed, CPU, CpuBackend)


class Tensors:
    """`Threads`, for torch's."""

    def __init__(self, *fields):
        self.link = Threads(*fields)

    def __getattr__(self, name):
        return lambda *tensors: getattr(self.link, name)(*(each.numpy() for each in tensors))


class ByTurns(Interpreted):
    """Threads share one interpreter, which is on throughout."""

    active, lock = contextlib.nullcontext, threading.Lock()

    def launch(self, *args, **constants):
        with self.lock:
            super().launch(*args, **constants)


@seeds((), 6)
def test_on_ranks_of_a_gpu(seed):
    with Interpreted(plan_for(varied_config(seed), DEVICES["gpu"])).active():
        on_ranks(seed, DEVICES["gpu"], lambda p, rank: GpuBackend(p, rank, ByTurns(p)), Tensors)


@pytest.mark.parametrize("kind", ["gpu", pytest.param("tpu", marks=pytest.mark.exhaustive)])
def test_an_adapter_that_overflows_spoils_only_its_own_rows(kind):
    flags = {"dtype": "float16", "max_num_batched_tokens": 16}
    plan = plan_for(varied.adapted_llama(), DEVICES[kind], **flags)
    backend, [batch] = rig.start(plan, kind), rig.conversation(plan, (2, 2, 2, 2))
    batch.hidden_rows, sound = list(range(8)), varied.random_adapter(plan.config, 0)
    base = backend.encode(batch)()
    backend.load_adapter(1, sound)
    batch.adapters = [NO_ADAPTER, 1, NO_ADAPTER, NO_ADAPTER]
    before = backend.encode(batch)()
    for slot, scales in ((0, (1e9, 1)), (2, (1, 1e9))):
        huge = {site: Factors(*map(np.multiply, each, scales)) for site, each in sound.items()}
        backend.load_adapter(slot, huge)
    batch.adapters[2:] = [0, 2]
    after = backend.encode(batch)()
    assert after.sampled[:4] == before.sampled[:4]
    assert after.sampled[:2] == base.sampled[:2]
    np.testing.assert_array_equal(after.hidden[:4], before.hidden[:4])
    assert np.abs(before.hidden[2:4] - base.hidden[2:4]).max() > 0.1
    assert not np.isfinite(after.hidden[4:]).any()


@pytest.mark.exhaustive
@pytest.mark.parametrize("quantization", ["int4", "fp8"])
@pytest.mark.parametrize("kind", ["gpu", "tpu"])
def test_adapters_lie_over_quantized_weights(kind, quantization):
    """The MLP is wide enough that a GPU splits the adapters' inputs."""
    config = varied.adapted_llama(hidden_size=64, intermediate_size=576, head_dim=32)
    plan = plan_for(config, DEVICES[kind], quantization=quantization)
    varied.assert_like_the_reference(plan, varied.run(plan, rig.start(plan, kind)))


def test_a_carried_token_finds_its_row_of_the_tables_adapter_on_a_gpu():
    plan = plan_for(varied.adapted_llama(), DEVICES["gpu"])
    backend, (first, second) = rig.start(plan), rig.conversation(plan, (1, 1), (1, 1))
    backend.load_adapter(2, factors := varied.random_adapter(plan.config, 1))
    assert "embed_tokens.weight" in factors
    first.adapters = second.adapters = [2, NO_ADAPTER]
    drawn = [each.token for each in backend.submit(first)()]
    carried = backend.submit(replace(second, carried=[(0, 0), (1, 1)]))()
    assert carried == backend.submit(replace(second, tokens=drawn))()


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["bert", "modernbert"])
@pytest.mark.parametrize("chip", ["h100", "tpu-v6e"])
def test_encoders_agree_with_transformers(tmp_path, chip, family):
    model, texts = pooling.save_model(tmp_path, family), pooling.prompts(37, 1, 20, 6)
    flags = {"max_model_len": 64, "max_num_batched_tokens": 64, "max_num_seqs": 3}
    engine = pooling.start(model, device=chip, interpret=True, block_size=16, **flags)
    found = pooling.pool(engine, texts, "token_embed", use_activation=False)
    pooling.assert_close(found, [pooling.transformers_rows(model, each) for each in texts])
