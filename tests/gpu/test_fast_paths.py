"""CUDA graphs, overlap and the measured step. Without a GPU, a recorder stands in for capture."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gpu import rig
from gpu.oracles import check_steps
from torch.utils._python_dispatch import TorchDispatchMode

from octavo import OctavoError
from octavo.backends.gpu import graphs
from octavo.backends.gpu.executor import GpuBackend
from octavo.backends.gpu.interpreted import Interpreted
from octavo.backends.gpu.packing import Packer
from octavo.backends.gpu.present import Present
from octavo.backends.gpu.runtime import CaptureError
from octavo.graph.sharding import weight_table
from octavo.spec.batch import Batch, Segment
from octavo.spec.rank import Rank

SMALL = rig.config(num_attention_heads=1, num_key_value_heads=1)


@pytest.fixture(autouse=True)
def _only_warnings(caplog):
    caplog.set_level("WARNING", "octavo")


class Recording(TorchDispatchMode):
    """Like a graph, it keeps each operation's arguments and memory, and cannot read a value."""

    def __init__(self):
        super().__init__()
        self.work = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("the host read a value during a capture")
        out = operation(*args, **kwargs or {})
        self.work.append(lambda: out.copy_(operation(*args, **kwargs or {})))
        return out


class Played(Interpreted):
    recording = None

    def launch(self, *args, **constants):
        def work():
            Interpreted.launch(self, *args, **constants)

        return work() if self.recording is None else self.recording.work.append(work)

    def capturer(self):
        def capture(work):
            with Recording() as self.recording:
                result = work()
            steps, self.recording = self.recording.work, None
            return lambda: [step() for step in steps], result

        return capture


def prepared(fault=None, rank=None, raw=SMALL, **flags):
    """A back end with its weights, which takes itself for one on a GPU."""
    flags = {"max_num_seqs": 4, "max_num_batched_tokens": 4} | flags
    plan = replace(rig.plan_for(raw, **flags), interpret=False)
    kind = type("Faulty", (Present if rig.PRESENT else Played,), fault or {})
    runtime = kind(plan, 0) if rig.PRESENT else kind(plan)
    backend = GpuBackend(plan, rank(plan) if rank else Rank.whole(plan), runtime)
    backend.load(weight_table(plan.config, plan.tensor_parallel), rig.read_random)
    return plan, backend


def test_small_steps_replay_their_bucket(caplog, monkeypatch):
    plan, backend = prepared(max_num_batched_tokens=20)
    backend.allocate(plan)
    assert backend.graphs.buckets == [(1, 0), (2, 0), (4, 0), (16, 4), (20, 4)]
    assert (backend.overlaps, caplog.messages) == (True, [])
    used, replay = [], backend.graphs.replay
    monkeypatch.setattr(backend.graphs, "replay", lambda *a: used.append(a[1]) or replay(*a))
    check_steps(plan, backend, [(17, 2, 1), (1, 1, 1), (0, 1), (1, 3, 1, 1), (1, 1, 1, 1)])
    assert used == [(20, 4), (4, 0), (1, 0), (16, 4), (4, 0)]


@pytest.mark.exhaustive
def test_recurrent_states_move_between_slots_in_a_replay(caplog):
    layers = {"num_hidden_layers": 2, "full_attention_interval": 2, "head_dim": 24}
    heads = {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_value_head_dim": 20}
    raw = SMALL | layers | heads | {"model_type": "qwen3_5_text"}
    plan, backend = prepared(raw=raw, max_num_batched_tokens=20, num_state_slots=16)
    backend.measure()
    backend.allocate(plan)
    assert (bool(backend.graphs), backend.overlaps, caplog.messages) == (True, True, [])
    check_steps(plan, backend, [(17, 2, 1), (1, 1, 1), (0, 1), (1, 3, 1, 1), (1, 1, 1, 1)])


def test_enforce_eager_records_nothing():
    plan, backend = prepared({"capturer": None}, enforce_eager=True, max_num_seqs=1)
    backend.allocate(plan)
    assert backend.graphs is None


def _stale(self):
    return lambda work: (lambda: None, work())


def _refused(self):
    def capture(work):
        raise CaptureError("operation not permitted when stream is capturing")

    return capture


@pytest.mark.parametrize(("capturer", "words"), [(_stale, "differs"), (_refused, "not permitted")])
def test_faulty_graphs_are_dropped_with_one_warning(caplog, capturer, words):
    plan, backend = prepared({"capturer": capturer}, max_num_seqs=1)
    backend.allocate(plan)
    backend.allocate(plan)
    [warning] = caplog.messages
    assert words in warning
    assert (backend.graphs, backend.overlaps) == (None, True)


def test_overlap_that_loses_a_token_is_dropped_with_a_warning(caplog, monkeypatch):
    pack = Packer.pack
    monkeypatch.setattr(Packer, "pack", lambda p, b, *a: pack(p, replace(b, carried=[]), *a))
    plan, backend = prepared(enforce_eager=True, max_num_seqs=1)
    backend.allocate(plan)
    assert not backend.overlaps
    assert "will not overlap" in caplog.text


class Pipe:
    def __init__(self):
        self.sent = []

    def send(self, x):
        self.sent.append(x.clone())

    def receive(self, x):
        x.copy_(self.sent.pop(0))


def test_stages_talk_outside_their_graphs():
    pipe, stages = Pipe(), []
    for layer in range(2):
        plan, backend = prepared(
            rank=lambda plan, index=layer: Rank.of(plan, index, pipe),
            raw=SMALL | {"num_hidden_layers": 2, "mlp_bias": True},
            pipeline_parallel_size=2,
            max_num_seqs=2,
        )
        backend.allocate(plan)
        assert backend.graphs
        assert not pipe.sent
        stages.append(backend)
    reference = rig.start(plan, "reference")
    for batch in rig.conversation(plan, (3, 1), (1, 1)):
        nothing, got = (each.submit(batch)() for each in stages)
        wanted = reference.submit(batch)()
        assert nothing == []
        np.testing.assert_allclose([p[:2] for p in got], [p[:2] for p in wanted], atol=1e-4)


class Collectives:
    """One rank of two, which logs the size of each all-reduce. The other only votes."""

    def __init__(self, against):
        self.sizes, self._against = [], against

    def reduce(self, x):
        self.sizes.append(x.numel())
        if x.numel() == 1 and self.sizes.count(1) == self._against:
            x += 1

    def gather(self, x, out):
        out[:] = x


def test_ranks_run_the_same_collectives_when_one_cannot_record(caplog):
    def collectives(failing):
        state = SimpleNamespace(count=0)

        def capture(work):
            result = work()
            state.count += 1
            if failing and state.count == 2:
                raise CaptureError("out of memory")
            return lambda: None, result

        link = Collectives(against=None if failing else 2)
        fault, raw = {"capturer": lambda _: capture}, rig.config(num_attention_heads=2)
        plan, backend = prepared(fault, lambda p: Rank.of(p, 0, link), raw, tensor_parallel_size=2)
        backend.allocate(plan)
        assert backend.graphs is None
        return link.sizes

    assert collectives(failing=True) == collectives(failing=False)
    assert ["out of memory" in each for each in caplog.messages] == [True, False]
    assert "another rank" in caplog.messages[1]


@pytest.mark.parametrize(("dtype", "carried"), [("float16", "bfloat16"), ("float32", "float32")])
def test_all_reduces_carry_16_bits(dtype, carried):
    seen = set()
    link = SimpleNamespace(reduce=lambda x: seen.add(x.dtype), gather=lambda x, out: out.copy_(x))
    flags = {"tensor_parallel_size": 2, "dtype": dtype, "raw": rig.config(num_attention_heads=2)}
    plan, backend = prepared(rank=lambda plan: Rank.of(plan, 0, link), **flags)
    with backend.model.runtime.active():
        backend.make_cache(plan)
    backend.submit(*rig.conversation(plan, (2,)))()
    assert seen == {getattr(torch, carried)}


def test_a_bucket_holds_any_step_that_fits_it():
    plan, generator = rig.plan_for(rig.config(), max_num_seqs=300), np.random.default_rng(0)
    packer, table = Packer(plan, plan.config.specs, 132), list(range(8300))
    for bucket in graphs.buckets(replace(plan, max_num_batched_tokens=1024)):
        shapes = set()
        for longest in (2, 500, 2**17):
            most = bucket.rows // max(bucket.prefills, 1)
            lengths = generator.integers(2, most + 1, bucket.prefills).tolist() if most > 1 else []
            room = min(bucket.rows - sum(lengths), 300 - len(lengths))
            lengths += [1] * generator.integers(not lengths, room + 1)
            segments = [Segment(int(generator.integers(longest)), n, [table]) for n in lengths]
            step = packer.pack(Batch([0] * sum(lengths), segments), bucket)
            shapes.add(tuple(each.shape for each in step.arrays[:-1]))
            [work] = step.work.values()
            assert work.decodes[:, 2].clip(0).sum() == work.parts[:, 2].sum() >= lengths.count(1)
        assert len(shapes) == 1


def test_measuring_leaves_out_the_weights_and_the_cache():
    flags = {"max_num_batched_tokens": 3, "max_num_seqs": 1}
    plan, backend = prepared({"taken_bytes": lambda _: 2**30}, **flags)
    measured = backend.measure()
    assert measured + plan.weights_bytes + backend.cache_report().bytes == 2**30 + 2**28


def test_running_out_of_memory_names_the_fix():
    def multiply(*_):
        raise torch.OutOfMemoryError

    with pytest.raises(OctavoError, match="lower --max-num-batched-tokens"):
        prepared({"multiply": multiply})[1].measure()


@pytest.mark.skipif(not rig.PRESENT, reason="needs a GPU")
@pytest.mark.parametrize("format", ["auto", "fp8", "int4"])
def test_on_a_gpu_a_step_stays_within_the_measurement_and_never_waits(format, caplog):
    heads = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 128}
    raw = rig.config(hidden_size=1024, intermediate_size=4096, vocab_size=32000, **heads)
    sizes = {"max_num_seqs": 40, "max_num_batched_tokens": 2048}
    plan, backend = prepared(raw=raw, dtype="auto", kv_cache_dtype=format, **sizes)
    measured = backend.measure()
    backend.allocate(plan)
    assert (bool(backend.graphs), backend.overlaps, caplog.messages) == (True, True, [])
    torch.cuda.set_sync_debug_mode("error")
    try:
        handles = [backend.submit(b) for b in rig.conversation(plan, (500, 9), (1,) * 40, (1, 1))]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(each.token >= 0 for handle in handles for each in handle())
    assert backend.model.runtime.taken_bytes() <= measured + plan.weights_bytes + plan.cache_bytes


@pytest.mark.skipif(rig.PRESENT, reason="needs a PyTorch without a GPU")
def test_a_torch_that_cannot_use_the_gpu_is_named():
    with pytest.raises(OctavoError, match=r"PyTorch.*--device cpu"):
        Present(rig.plan_for(SMALL), 0)
