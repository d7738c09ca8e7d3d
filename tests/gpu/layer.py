"""A layer's cache on a GPU, beside the reference back end's."""

from dataclasses import replace

import numpy as np
import torch
from gpu import rig

from octavo.backends.arrays import NUMPY_TYPES, flatten
from octavo.backends.gpu.cache import QKTransform, allocate
from octavo.backends.gpu.packing import Packer
from octavo.backends.reference import ops
from octavo.backends.reference.cache import Store
from octavo.models.blocks import Traced, attend, project_qkv
from octavo.spec.formats import Encoding
from octavo.spec.layers import LayerSpec

RAGGED = [(33, 5, 1), (1, 17, 0)]
_MOST_BLOCKS = 2048  # that the reference has


class Copied(Store):
    """Holds the kernel's codes, so that a value which rounded the other way is no difference."""

    def write(self, slots, x):
        pass


class Layer:
    """One layer's cache, in which every byte is 0xFF to begin with, beside the reference's."""

    def __init__(
        self,
        format,
        chip="h100",
        size=32,
        group=3,
        scales=None,
        processors=1,
        window=None,
        rope=None,
        spread=0.0,
        softcap=None,
        sinks=False,
        drafts=0,
        kv_heads=2,
        **flags,
    ):
        """With a `spread`, keys have centres of that size, which `rope` turns."""
        spec = LayerSpec(kv_heads * group, kv_heads, size, size**-0.5, window, softcap)

        def model(g, _):
            x = g.embed("tokens", 8, 8)
            for _ in g.layers("layers", 1):
                x = attend(g, project_qkv(g, x, spec), spec, rope, 8, sinks="sinks" * sinks)
            return Traced(g.logits(x, 8), 8192, False)

        plan = rig.plan_for(rig.traced(model), chip, kv_cache_dtype=format, **flags)
        plan = replace(plan, kv_scales=(scales,) if scales else (), draft_tokens=drafts)
        self.plan = plan = rig.with_statistics(plan, spread) if spread else plan
        self.spec, self.runtime, self._rope = spec, rig.runtime_for(plan), rope
        memory, caches = allocate(self.runtime, plan, plan.config.graph, 0)
        memory.fill_(0xFF)
        self.cache, self.packer = caches[0], Packer(plan, plan.config.specs, processors)
        self.parts = [each for each in (self.cache.own, self.cache.fine) if each.heads]
        self._blocks = min(plan.blocks + 1, _MOST_BLOCKS)
        self._sinks = np.linspace(0, 5, spec.heads, dtype=np.float32) if sinks else None
        self.expected = self._stores(Store)
        self.writers = {}  # of each slot, the part

    def _stores(self, kind):
        """The keys and the values of the cache, and of any copy."""
        shape = self._blocks * self.plan.block_size, self.spec.kv_heads, self.spec.head_size
        return [
            [kind(each, *shape, x) for each, x in zip(format, self.plan.scales(0), strict=True)]
            for format in self.plan.kv_format.parts([0]).values()
        ]

    def stored(self):
        parts = self._stores(Copied)
        for part, stores in zip(self.parts, parts, strict=True):
            sides = stores, self.cache.format, part.arrays[::2], part.arrays[1::2]
            for store, own, codes, scales in zip(*sides, strict=True):
                raw = self._by_slot(codes)
                if store.encoding is Encoding.INT4:
                    raw = np.stack([raw & 15, raw >> 4], -1).reshape(*raw.shape[:2], -1) - 8
                elif own is Encoding.INT4:  # the even pairs of channels come first
                    channels = sorted(range(raw.shape[-1]), key=lambda each: each // 2 % 2)
                    raw = np.ascontiguousarray(raw[..., np.argsort(channels)])
                store.codes = raw.view(NUMPY_TYPES[store.encoding])[..., : self.spec.head_size]
                if scales is not None:
                    store.scales = self._by_slot(scales).view(store.scales.dtype)
        return parts

    def _by_slot(self, array):
        array = array[: self._blocks].transpose(1, 2).flatten(0, 1).contiguous()
        return array.view(torch.uint8).cpu().numpy()

    def step(self, batch, qkv):
        """What the kernels give, and what they should."""
        packed = self.packer.pack(batch)
        with self.runtime.active():
            step, [there] = packed.upload(self.runtime), self.runtime.upload([qkv])
            sinks = [] if self._sinks is None else self.runtime.upload([self._sinks])
            queries = self.cache.write(step, there, QKTransform())
            got = rig.numbers(self.cache.attend(step, queries, *sinks))
        for index, part in enumerate(self.parts):  # a block may pass from one to the other
            slots, size = packed.slots[:, part.group], self.plan.block_size
            firsts = slots[slots % size == 0].tolist()
            self.writers |= {first + at: None for first in firsts for at in range(size)}
            self.writers |= dict.fromkeys(slots.tolist(), index)
        self._attend(batch, qkv, self.expected)
        return got, self._attend(batch, qkv, self.stored())

    def _attend(self, batch, qkv, parts):
        plan, (stores, *fine) = self.plan, parts
        flat = flatten(batch, plan.block_size, len(plan.groups))
        copy = (self.cache.fine.group, *fine) if fine else None
        own = 0, self._sinks, copy, (plan.statistics(0), self._rope)
        return ops.attend(self.spec, qkv, stores, flat, plan.block_size, *own)

    def check(self, steps=RAGGED):
        generator = np.random.default_rng(0)
        # In 16 bits the queries, the weights and the result are each rounded, by up to 2**-8.
        tolerance = 2e-5 if self.plan.dtype is Encoding.FLOAT32 else 0.04
        for batch in rig.conversation(self.plan, *steps):
            qkv = generator.normal(size=(len(batch.tokens), sum(self.spec.sections)))
            got, wanted = self.step(batch, qkv.astype(np.float32))
            np.testing.assert_allclose(got, wanted, atol=tolerance, equal_nan=False)
            assert np.abs(got - wanted).mean() < tolerance / 12
        for index, stores in enumerate(self.stored()):
            written = [slot for slot, part in self.writers.items() if part == index]
            for found, expected in zip(stores, self.expected[index], strict=True):
                _check_codes(found, expected, written)


def _check_codes(found, expected, slots):
    same = found.codes[slots] == expected.codes[slots]
    # The Hadamard transform adds in another order, which moves a few values over an edge.
    assert same.mean() > 0.995 if found.encoding.rotated else same.all()
    scales = (each.scales[slots].astype(np.float32) for each in (found, expected))
    np.testing.assert_allclose(*scales, rtol=2**-7)
