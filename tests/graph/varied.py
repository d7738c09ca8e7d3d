"""Steps with hidden rows, adapters, token types, inputs and drafts, beside the reference's."""

import random
from dataclasses import replace

import numpy as np
from gpu import rig

from octavo.backends.arrays import input_width
from octavo.graph.adapters import with_adapters
from octavo.models import read_config
from octavo.spec import ops
from octavo.spec.adapters import NO_ADAPTER, Factors
from octavo.spec.batch import Batch, LogitsRequest, Penalties, SamplingMetadata, Segment
from octavo.spec.graph import Graph

STEPS = [(19, 3), (4, 1, 22), (2, 5, 1, 3), (1, 1, 1)]
STATE_SLOTS = 16  # each of four sequences may have its source, its target and two snapshots


def with_slots(config, slots, rank, wanted=lambda _: True):
    graph = with_adapters(config.graph, slots, rank, wanted)
    return replace(config, graph=graph, adapter_slots=slots)


def adapted_llama(**settings):
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "tie_word_embeddings": True}
    return with_slots(read_config(rig.config(**heads | settings), "tiny"), 3, 8)


def as_encoder(config):
    """A decoder's graph without its head, and with attention that looks ahead."""

    def changed(op):
        attends = isinstance(op, ops.Attention)
        return replace(op, spec=op.spec._replace(causal=False)) if attends else op

    body, _ = config.graph.cut(config.graph.head.id)
    return replace(config, graph=Graph(x._replace(op=changed(x.op)) for x in body), tied=False)


def random_adapter(config, seed):
    """With ranks that differ by site, and some sites left out."""
    rng, factors = np.random.default_rng(seed), {}
    for site, op in config.graph.sites.items():
        weight, rank = op.weight, rng.integers(1, op.lora.rank + 1)
        sections, inputs, outputs = len(weight.sections), weight.columns, weight.rows
        if isinstance(op, ops.Embed):
            sections, inputs, outputs = 1, outputs, inputs
        a, b = rng.normal(0, 0.2, (sections, rank, inputs)), rng.normal(0, 0.2, (outputs, rank))
        if rng.random() < 0.8:
            factors[site] = Factors(a.astype("f"), (b / rank**0.5).astype("f"))
    return factors


def batches(plan, steps=STEPS, seed=0):
    rng, config = random.Random(seed), plan.config
    talks = [[each] for each in steps] if config.encoder else [steps]
    for batch in (each for talk in talks for each in rig.conversation(plan, *talk)):
        rows, count = range(len(batch.tokens)), config.adapter_slots
        # Requests score a known token, so that a near tie is no difference.
        requests = [
            each._replace(target=each.row % config.vocab_size) for each in batch.logits_requests
        ]
        wanted = requests[:: rng.choice([1, -3])] if config.graph.head else []
        inputs = np.random.default_rng(seed).normal(size=(len(rows), input_width(config.graph)))
        slots = rng.sample([NO_ADAPTER, count - 1, 0, count - 1], 4)[: len(batch.segments)]
        yield replace(
            batch,
            logits_requests=wanted,
            hidden_rows=list(rows[rng.randrange(2) :: rng.choice([1, 4])]) * plan.encodes,
            adapters=slots * bool(count),
            token_types=rng.choices([0, 1], k=len(rows)) * (rng.random() < 0.8),
            inputs=inputs.astype("f").tobytes() * (rng.random() < 0.8),
        )


def run(plan, backend, steps=STEPS):
    """All the steps are in flight at once, and a slot changes hands between any two."""
    config, handles = plan.config, []
    if config.adapter_slots:
        backend.load_adapter(0, random_adapter(config, 99))
    for index, batch in enumerate(batches(plan, steps)):
        if config.adapter_slots:
            backend.load_adapter(config.adapter_slots - 1, random_adapter(config, index))
        handles.append(backend.encode(batch))
    return [handle() for handle in handles]


def assert_like_the_reference(plan, results, steps=STEPS, tolerance=1e-4):
    for got, wanted in zip(results, run(plan, rig.start(plan, "reference"), steps), strict=True):
        assert (got.hidden.shape, got.hidden.dtype) == (wanted.hidden.shape, np.float32)
        np.testing.assert_allclose(got.hidden, wanted.hidden, atol=tolerance, equal_nan=False)
        ours, theirs = ([each[:2] for each in result.sampled] for result in (got, wanted))
        np.testing.assert_allclose(ours, theirs, atol=tolerance, equal_nan=False)


def check_drafts(plan, backend):
    """Each row has a mask and penalties of its own. A step starts where the drafts went wrong."""
    reference, rng, vocab = rig.start(plan, "reference"), random.Random(0), plan.config.vocab_size
    answers, results = [[] for _ in range(plan.max_num_seqs)], []
    for each in (backend, reference):
        each.load_adapter(1, random_adapter(plan.config, 0))
    for _ in range(3):
        batch = Batch(adapters=[index % 2 or NO_ADAPTER for index in range(len(answers))])
        for index, answer in enumerate(answers):
            tokens = rng.choices(range(vocab), k=1 + plan.draft_tokens)
            batch.segments.append(Segment(len(answer), len(tokens), [[1 + index]]))
            for at, token in enumerate(tokens):
                penalties = Penalties(1.5, 0.3, 0.4, answer + tokens[: at + 1], 1)
                metadata = SamplingMetadata(rng.randbytes(-(-vocab // 8)), (), penalties)
                batch.logits_requests.append(LogitsRequest(len(batch.tokens), metadata, 0))
                batch.tokens.append(token)
            answer += tokens[: rng.randint(1, plan.draft_tokens)]
        results.append([[out[:2] for out in each.submit(batch)()] for each in (backend, reference)])
    np.testing.assert_allclose(*zip(*results, strict=True), atol=1e-4)
