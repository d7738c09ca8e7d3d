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


class Copied(Store):
    """Holds the kernel's codes, so that a value which rounded the other way is no difference."""

    def write(self, slots, x):
        pass


class Layer:
    """One layer's cache, in which every byte is 0xFF to begin with, beside the reference's."""

    def __init__(
        self, format, chip="h100", size=32, group=3, scales=None, processors=1, window=None, **flags
    ):
        self.spec = spec = LayerSpec(2 * group, 2, size, size**-0.5, window)

        def model(g, _):
            x = g.embed("tokens", 8, 8)
            for _ in g.layers("layers", 1):
                x = attend(g, project_qkv(g, x, spec), spec, None, 8)
            return Traced(g.logits(x, 8), 1024, False)

        plan = rig.plan_for(rig.traced(model), chip, kv_cache_dtype=format, **flags)
        self.plan = plan = replace(plan, kv_scales=(scales,) if scales else ())
        self.runtime = rig.runtime_for(plan)
        memory, caches = allocate(self.runtime, plan, plan.config.graph, 0)
        memory.fill_(0xFF)
        self.cache, self.packer = caches[0], Packer(plan, plan.config.specs, processors)
        self.expected = self._stores(Store)
        self.written = []

    def _stores(self, kind):
        shape = (81 * self.plan.block_size, 2, self.spec.head_size)
        sides = zip(self.cache.format, self.plan.scales(0), strict=True)
        return [kind(encoding, *shape, static) for encoding, static in sides]

    def stored(self):
        cache, stores = self.cache, self._stores(Copied)
        arrays = (cache.k_codes, cache.k_scales), (cache.v_codes, cache.v_scales)
        for store, (codes, scales) in zip(stores, arrays, strict=True):
            raw = self._by_slot(codes)
            if store.encoding is Encoding.INT4:
                raw = np.stack([raw & 15, raw >> 4], -1).reshape(*raw.shape[:2], -1) - 8
            store.codes = raw.view(NUMPY_TYPES[store.encoding])[..., : self.spec.head_size]
            if scales is not None:
                store.scales = self._by_slot(scales).view(store.scales.dtype)
        return stores

    def _by_slot(self, array):
        array = array[:81].transpose(1, 2).flatten(0, 1).contiguous()
        return array.view(torch.uint8).cpu().numpy()

    def step(self, batch, qkv):
        """What the kernels give, and what they should."""
        with self.runtime.active():
            packed = self.packer.pack(batch)
            step, [there] = packed.upload(self.runtime), self.runtime.upload([qkv])
            got = rig.numbers(self.cache.attend(step, self.cache.write(step, there, QKTransform())))
        self.written += packed.slots[:, 0].tolist()
        flat = flatten(batch, size := self.plan.block_size, 1)
        ops.attend(self.spec, qkv, self.expected, flat, size)
        return got, ops.attend(self.spec, qkv, self.stored(), flat, size)

    def check(self, steps=RAGGED):
        generator = np.random.default_rng(0)
        # In 16 bits the queries, the weights and the result are each rounded, by up to 2**-8.
        tolerance = 2e-5 if self.plan.dtype is Encoding.FLOAT32 else 0.04
        for batch in rig.conversation(self.plan, *steps):
            qkv = generator.normal(size=(len(batch.tokens), sum(self.spec.sections)))
            got, wanted = self.step(batch, qkv.astype(np.float32))
            np.testing.assert_allclose(got, wanted, atol=tolerance, equal_nan=False)
            assert np.abs(got - wanted).mean() < tolerance / 12
        for found, expected in zip(self.stored(), self.expected, strict=True):
            same = found.codes[self.written] == expected.codes[self.written]
            # The Hadamard transform adds in another order, which moves a few values over an edge.
            assert same.mean() > 0.995 if found.encoding.rotated else same.all()
            scales = (each.scales[self.written].astype(np.float32) for each in (found, expected))
            np.testing.assert_allclose(*scales, rtol=2**-7)
