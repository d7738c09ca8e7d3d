"""LoRA, against the reference back end."""

from dataclasses import replace

import numpy as np
import pytest
from cpu.steps import VOCAB, FourRanks, batch_of, plan_for, random_texts, start, traced

from octavo.backends.cpu import kernels
from octavo.graph.adapters import with_adapters
from octavo.models.blocks import Traced
from octavo.spec import ops
from octavo.spec.adapters import NO_ADAPTER, Factors
from octavo.spec.batch import LogitsRequest
from octavo.spec.layers import LayerSpec
from octavo.spec.weights import Role

SETS = kernels.supported()
TEXTS = random_texts(1, 21, 1, 70, 3, 1, 18, 200)
SLOTS = [2, 0, NO_ADAPTER, 1, 2, 0, NO_ADAPTER, 2]


def decoder(head_size=16, width=80, size=56):
    """The first layer has a gate and fuses its residuals. The second fuses no activation."""

    def trace(g, _):
        x, spec = g.embed("tokens", VOCAB, width), LayerSpec(4, 2, head_size, 0.2)
        for index in g.layers("layers", 2):
            y = g.norm(x, "first", 1e-5)
            y = g.linear(y, Role.QKV, "qkv", spec.sections, head_size=head_size)
            y = g.attention(g.split(y, spec.sections), spec)
            x += g.linear(y, Role.OUT, ["out"], (width,), bias=True)
            y = g.linear(
                g.norm(x, "second", 1e-5), Role.UP, ["gate", "up"], (size, size), bias=True
            )
            y = g.activate(y * (1 + index), ops.Activation.SILU, gated=True)
            x += g.linear(y, Role.DOWN, ["down"], (width,))
        return Traced(g.logits(g.norm(x, "last", 1e-5), VOCAB), 512, False)

    return traced(trace)


def with_room(config, slots=3, rank=40):
    graph = with_adapters(config.graph, slots, rank, lambda _: True)
    return replace(config, graph=graph, adapter_slots=slots)


def random_adapter(config, rank, share=1.0):
    """It adapts about that share of the sections."""
    rng, factors = np.random.default_rng(rank), {}
    for site, op in with_room(config).graph.sites.items():
        sections, outputs, inputs = op.weight.sections, op.weight.rows, op.weight.columns
        if isinstance(op, ops.Embed):
            sections, outputs, inputs = (inputs,), inputs, outputs
        live = rng.random(len(sections)) < share
        a = rng.normal(0, 0.2, (len(sections), rank, inputs)) * live[:, None, None]
        b = rng.normal(0, 0.2 * rank**-0.5, (outputs, rank)) * np.repeat(live, sections)[:, None]
        if live.any():
            factors[site] = Factors(a.astype("f"), b.astype("f"))
    return factors


def loaded(backend, config):
    backend.load_adapter(0, random_adapter(config, 40))  # which must leave no trace
    for slot, settings in enumerate([(5, 0.5), (40,), (16,)]):
        backend.load_adapter(slot, random_adapter(config, *settings))
    return backend


def results(backend, texts=TEXTS, slots=SLOTS):
    """For each text, a row for each token: its hidden state, and then a logprob."""
    rows = list(range(sum(map(len, texts))))
    requests = [LogitsRequest(row, 7, 0) for row in rows]
    batch = batch_of(texts, adapters=slots, logits_requests=requests, hidden_rows=rows)
    sampled, hidden = backend.encode(batch)()
    table = np.column_stack([hidden, [each.logprob for each in sampled]])
    return np.split(table, np.cumsum(list(map(len, texts)))[:-1])


def expected(config):
    return np.vstack(results(loaded(start(plan_for(with_room(config)), "reference"), config)))


@pytest.mark.parametrize("isa", SETS)
@pytest.mark.parametrize("shape", [(), (22, 90, 37)])
def test_float32_agrees_with_the_reference(isa, shape):
    config = decoder(*shape)
    backend = loaded(start(plan := plan_for(with_room(config), isa)), config)
    backend.allocate(plan)
    np.testing.assert_allclose(np.vstack(results(backend)), expected(config), atol=5e-5)


@pytest.mark.parametrize("isa", SETS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("shape", [(), (22, 90, 37)])
def test_half_precision_loses_little_more_than_the_base_does(isa, dtype, shape):
    config = decoder(*shape)
    backend = loaded(start(plan_for(with_room(config), isa, dtype=dtype)), config)
    error = np.vstack(results(backend)) - expected(config)
    base = np.vstack(results(backend, slots=[]))
    base -= np.vstack(results(start(plan_for(config), "reference"), slots=[]))
    assert error.std(axis=1).max() < 3 * base.std(axis=1).max()


@pytest.mark.parametrize("isa", SETS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_row_depends_on_its_own_adapter_alone(isa, dtype):
    config = decoder()
    mixed = results(loaded(start(plan_for(with_room(config), isa, dtype=dtype)), config))
    base = start(plan_for(config, isa, dtype=dtype))
    for text, slot, got in zip(TEXTS, SLOTS, mixed, strict=True):
        if slot == NO_ADAPTER:
            [alone] = results(base, [text], [])
        else:
            rank, share = [(5, 0.5), (40, 1), (16, 1)][slot]
            backend = start(plan_for(with_room(config, 1, rank), isa, threads=1, dtype=dtype))
            backend.load_adapter(0, random_adapter(config, rank, share))
            [alone] = results(backend, [text], [0])
        np.testing.assert_array_equal(got, alone)


def test_ranks_share_an_adapter():
    config = decoder(size=37)
    got = np.vstack(results(loaded(FourRanks(with_room(config)), config)))
    np.testing.assert_allclose(got, expected(config), atol=5e-5)


def test_segments_need_no_order():
    """Unlike `submit`, `inspect` leaves them as they are."""
    config, texts = decoder(), random_texts(*[1, 2] * 8)
    plan, slots = plan_for(with_room(config), dtype="bfloat16"), SLOTS * 2
    backend, requests = loaded(start(plan), config), [LogitsRequest(row, 0) for row in range(24)]
    mixed = backend.inspect(batch_of(texts, adapters=slots, logits_requests=requests)).logits
    alone = [
        backend.inspect(batch_of([text], adapters=[slot], logits_requests=requests[: len(text)]))
        for text, slot in zip(texts, slots, strict=True)
    ]
    np.testing.assert_array_equal(mixed, np.vstack([each.logits for each in alone]))


def test_what_does_not_fit_is_refused():
    config = decoder()
    backend = start(plan_for(with_room(config, 2, 8)))
    with pytest.raises(ValueError, match="does not fit its slot"):
        backend.load_adapter(0, random_adapter(config, 40))
    with pytest.raises(ValueError, match="has no slot"):
        backend.load_adapter(2, {})
    with pytest.raises(ValueError, match="has no slot"):
        results(backend)
