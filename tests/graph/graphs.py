"""Makes random legal models from a seed: any operations, in any order that ranks can share."""

import itertools
import random
from dataclasses import replace

from gpu import rig
from graph.varied import with_slots

from octavo.models.blocks import Traced
from octavo.spec.layers import LayerSpec, RecurrenceSpec
from octavo.spec.ops import Activate, Activation, Rope
from octavo.spec.weights import Role

VOCAB = 37


def random_config(seed):
    return rig.traced(lambda g, _: _Maker(g, random.Random(seed)).model())


def varied_config(seed):
    """By turns with a head, without one, and an encoder. It may take token types and another
    model's hidden states, and has room for adapters at most of its sites."""
    rng, kind = random.Random(seed), seed % 3
    config = rig.traced(lambda g, _: _Maker(g, rng, True, head=not kind, causal=kind < 2).model())
    slots, rank = rng.choice([(3, 4), (3, 20), (5, 64)])
    return with_slots(replace(config, vocab_size=VOCAB), slots, rank, lambda _: rng.random() < 0.85)


class _Maker:
    def __init__(self, g, rng, varied=False, head=True, causal=True):
        self.varied, self.head, self.causal = varied, head, causal
        self.g, self.rng, self.names = g, rng, map("w{}".format, itertools.count())
        self.width, self.taps = rng.choice([12, 24, 37, 48]), rng.randint(2, 5)
        sizes = rng.choice([5, 16, 33]), rng.choice([3, 32, 37])
        self.recurrence = RecurrenceSpec(rng.choice([2, 4]), rng.choice([1, 2]), *sizes)
        self.gates = rng.randint(1, 2)  # for each head: Mamba's, or the delta rule's

    def model(self):
        g, rng = self.g, self.rng
        x = g.embed("tokens", VOCAB, self.width)
        count = rng.randint(1, 3)
        self.early, self.cached = g.embed("more", VOCAB, count * 5, Role.LAYER_TOKENS), {}
        x *= 1.1
        if rng.random() < 0.3:
            x += g.embed("positions", 128, self.width, Role.POSITIONS)
        if self.varied and rng.random() < 0.6:
            x += g.embed("types", 2, self.width, Role.TOKEN_TYPES)
        if self.varied and rng.random() < 0.6:
            x = self.linear(g.concat(x, self.norm(g.input(7))), Role.LINEAR, self.width)
        attending = {rng.randrange(count), rng.randrange(count), rng.randrange(count)}
        for index in g.layers("layers", count):
            self.index = index
            x = self.layer(x, index in attending)
        if self.varied and rng.random() < 0.5:
            x = self.mlp(x)
        if not self.head:
            return Traced(self.norm(x), 128, False)
        logits = g.logits(self.norm(x), VOCAB, bias=rng.random() < 0.5)
        return Traced(
            g.softcap(logits * rng.choice([1, 0.5]), rng.choice([None, 2.0])),
            128,
            rng.random() < 0.5,
        )

    def layer(self, x, attends):
        """Each value may be read again later, and all that are left over are summed."""
        rng, values, unread = self.rng, [x], [x]
        steps = [self.mlp, self.unary, self.unary, self.binary, self.binary, self.reshape]
        steps += [self.experts, self.take_in]
        steps = rng.choices(steps, k=rng.randint(1, 6)) + [self.attention] * attends
        steps += [self.recurrent] * (rng.random() < 0.4 and self.causal)
        for step in rng.sample(steps, len(steps)):
            taken = rng.choices([*values, *unread, *unread], k=2 if step == self.binary else 1)
            values.append(step(*taken))
            unread = [each for each in unread if each not in taken] + values[-1:]
        return sum(unread[1:], unread[0])

    def unary(self, x):
        g, rng = self.g, self.rng
        return rng.choice(
            [
                self.norm,
                self.norm,
                lambda x: x * 0.7,
                lambda x: g.norm(x, None, 1e-2),
                lambda x: g.scale_by_weight(x, next(self.names)),
                lambda x: g.sigmoid_gate(x, self.linear(x, Role.ROUTER, 1)),
                lambda x: g.softcap(x, 0.8),
                lambda x: g.scale_by_position(x, 0.2, 5),
                lambda x: g.activate(x, rng.choice(list(Activation))),
                lambda x: self.linear(x, Role.LINEAR, x.width),
                lambda x: g.rope(x, self.rope(x.width)),
            ]
        )(x)

    def binary(self, x, y):
        return x + y if self.rng.random() < 0.75 else x * y

    def reshape(self, x):
        cut = self.rng.randrange(1, x.width)
        first, second = self.g.split(x, (cut, x.width - cut))
        return self.g.concat(second, self.g.softcap(first, self.rng.choice([None, 1.0])))

    def mlp(self, x):
        size, gated = self.rng.choice([5, self.width, 40]), self.rng.random() < 0.6
        wide = self.linear(x, Role.UP, *[size] * (1 + gated))
        wide *= self.rng.choice([1, 1, 1.5])
        wide = self.g.activate(wide, self.rng.choice(list(Activation)), gated)
        return self.linear(wide * self.rng.choice([1, 1, 0.5]), Role.DOWN, self.width)

    def take_in(self, x):
        return x + self.linear(self.g.layer_share(self.early, 5), Role.LINEAR, self.width)

    def experts(self, x):
        g, rng, name = self.g, self.rng, next(self.names)
        groups = rng.choice([1, 1, 3])
        settings = {each: rng.random() < 0.5 for each in ("sigmoid", "normalize")}
        settings |= {each: rng.choice(["", next(self.names)]) for each in ("bias", "expert_scales")}
        logits = self.linear(x, Role.ROUTER, groups * rng.choice([3, 7]))
        top, kept = rng.randint(1, 3), rng.randint(1, groups)
        routes = g.route(logits, top, scale=0.8, groups=groups, top_groups=kept, **settings)
        gated = rng.random() < 0.7
        limit = rng.choice([None, 0.3]) if gated else None
        activation = Activate(rng.choice(list(Activation)), gated, limit)
        up, down = [f"{name}.{{}}.up"], f"{name}.{{}}.down"
        return g.experts(x, routes, up, down, rng.choice([5, 40]), activation, rng.random() < 0.5)

    def recurrent(self, x):
        g, rng, spec = self.g, self.rng, self.recurrence
        y = self.linear(x, Role.QKV, *spec.sections, head_size=spec.sizes)
        settings = rng.random() < 0.5, rng.random() < 0.5
        y = g.convolve(y, [next(self.names)], spec.sections, spec.sizes, self.taps, *settings)
        gates = self.linear(x, Role.GATES, *[spec.heads] * self.gates)
        y = g.recur(y, gates * 3, spec, next(self.names))
        # A first token's result may be near 0, where a smaller epsilon blows up rounding errors.
        y = g.norm(y, None, 1e-3, size=spec.value_size)
        y = g.scale_by_weight(y, next(self.names), spec.value_size) if rng.random() < 0.5 else y
        return self.linear(y, Role.OUT, self.width)

    def latent_attention(self, x):
        g, rng = self.g, self.rng
        heads, size, plain = rng.choice([2, 4, 18]), rng.choice([12, 40]), rng.choice([5, 17])
        spec = LayerSpec(heads, 1, size, 0.3, rng.choice([None, 7]), rope_size=rng.choice([4, 12]))
        q, wide = (
            self.linear(x, Role.QKV, heads * n, head_size=n) for n in (spec.rope_size, plain)
        )
        k, v = (self.linear(x, Role.LINEAR, n) for n in spec.sizes)
        wide = g.by_head(wide, next(self.names), heads, (plain, size), transposed=True)
        y = g.by_head(g.attention((q, k, v, wide), spec), next(self.names), heads, (plain, size))
        return self.linear(y, Role.OUT, self.width)

    def shared_attention(self, x):
        g, (source, spec) = self.g, self.rng.choice([*self.cached.items()])
        q = self.linear(x, Role.QKV, spec.sections[0], head_size=spec.head_size)
        if self.rng.random() < 0.5:
            q = g.norm(q, next(self.names), 1e-2, size=spec.head_size)
        q = g.rope(q, self.rng.choice([None, self.rope(spec.head_size)]))
        return self.linear(g.shared_attention(q, source), Role.OUT, self.width)

    def attention(self, x):
        g, rng = self.g, self.rng
        if self.causal and self.cached and rng.random() < 0.4:
            return self.shared_attention(x)
        if self.causal and rng.random() < 0.2:
            return self.latent_attention(x)
        kv_heads, size = rng.choice([1, 2]), rng.choice([6, 12, 16])
        window, cap = rng.choice([None, None, 1, 7, 20]), rng.choice([None, None, 0.5])
        spec = LayerSpec(rng.choice([2, 4]), kv_heads, size, 0.3, window, cap, causal=self.causal)
        q, k, v = g.split(self.linear(x, Role.QKV, *spec.sections, head_size=size), spec.sections)
        settings = rng.choice(
            [None, {"size": size}, {"size": size, "bias": True}, {"across_heads": size}]
        )
        if settings:
            q, k = (g.norm(each, next(self.names), 1e-2, **settings) for each in (q, k))
        rope = rng.choice([None, self.rope(size), self.rope(size)])
        q, k = g.rope(q, rope), g.rope(k, rng.choice([rope, rope, self.rope(size)]))
        sinks, self.cached[self.index] = rng.choice(["", next(self.names)]), spec
        heads = g.attention((q, k, v * rng.choice([1, 1, 2])), spec, sinks)
        return self.linear(heads * rng.choice([1, 1, 0.5]), Role.OUT, self.width)

    def norm(self, x):
        return self.g.norm(x, next(self.names), 1e-2, bias=self.rng.random() < 0.3)

    def linear(self, x, role, *sections, **settings):
        bias = self.rng.random() < 0.5
        return self.g.linear(x, role, [next(self.names)], sections, bias=bias, **settings)

    def rope(self, size):
        frequencies = tuple(0.5**i for i in range(self.rng.randint(1, size // 2)))
        return Rope(size, frequencies, self.rng.choice([1.0, 1.2]), self.rng.random() < 0.5)
