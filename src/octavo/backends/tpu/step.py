"""The programs that the device runs: the step, and the head alone for picks that it leaves over."""

import itertools
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from jax import Array, ShapeDtypeStruct, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from octavo import models
from octavo.backends.tpu import cache, layout, packing, weights
from octavo.backends.tpu.attention import Segments
from octavo.backends.tpu.cache import Cache
from octavo.backends.tpu.layout import Bucket
from octavo.backends.tpu.ops import RANKS, Body, Head, LayerCache, Rows
from octavo.backends.tpu.sampling import Results, Turn, sample
from octavo.backends.tpu.weights import Parameters
from octavo.spec.batch import Batch
from octavo.spec.model import Ops
from octavo.spec.plan import Plan

# Or XLA copies all the layers' weights into another tiling, in every step.
_OPTIONS = {"v7x": {"xla_tpu_control_large_2nd_minor_layout_for_x16": False}}


class State(NamedTuple):
    """What a step changes in place."""

    cache: Cache
    stream: Array  # the last layer's output, which later turns of the head read


class Programs:
    """Compiles from shapes alone, so that it needs neither the weights nor the chip."""

    def __init__(self, plan: Plan, devices: list[Any]) -> None:
        self._plan = plan
        self.mesh = Mesh(np.array(devices), (RANKS,))
        self.everywhere = NamedSharding(self.mesh, PartitionSpec())
        self.buckets = layout.buckets(plan)
        self.parameters = weights.shapes(plan, self.mesh)
        config, pages = plan.config.shard(len(devices)), plan.config.layers * (plan.blocks + 1)
        encoding = plan.kv_format.layers[0].k
        codes, scales = cache.shapes(
            encoding, pages, plan.block_size, config.kv_heads, config.head_size
        )
        stream = (self.buckets[-1].tokens, config.hidden_size)
        self.state = State(
            Cache(self._split(codes, 3), None if scales is None else self._split(scales, 1)),
            ShapeDtypeStruct(stream, np.float32, sharding=self.everywhere),
        )

    def compile_step(self, bucket: Bucket) -> Any:
        tokens = packing.pack_tokens(self._plan, bucket, Batch())
        inputs = (self.parameters, self.state, *self._copied((*tokens, self._turn(bucket))))
        return self._compile(self._step, inputs, (_specs(self.state), PartitionSpec()), donate=1)

    def compile_head(self) -> Any:
        turn = self._copied(self._turn(self.buckets[-1]))
        inputs = (self.parameters.outer, self.state.stream, turn)
        return self._compile(self._head, inputs, PartitionSpec(), donate=())

    def _step(
        self, parameters: Parameters, state: State, rows: Rows, segments: Segments, turn: Turn
    ) -> tuple[State, tuple[Results, Array]]:
        plan, config = self._plan, self._plan.config
        family, ops = models.family_of(config), cast(Ops, Body(plan, rows, segments))
        x, whole = family.embed(ops, parameters.outer), state.cache
        # Layers with the same settings are traced and compiled once, as the body of a loop.
        settings = list(zip(config.windows, config.score_scales, strict=True))
        for _, run in itertools.groupby(range(config.layers), settings.__getitem__):
            alike = list(run)

            def layer(index: Array, carry: Any, like: int = alike[0]) -> tuple[Array, Cache]:
                w = {name: stack[index] for name, stack in parameters.layers.items()}
                pages = LayerCache(carry[1], index * (plan.blocks + 1))
                x, pages = family.layer(ops, config, like, w, carry[0], pages)
                return x, pages.whole

            x, whole = lax.fori_loop(alike[0], alike[-1] + 1, layer, (x, whole))
        stream = lax.dynamic_update_slice(state.stream, x, (0, 0))
        return State(whole, stream), self._head(parameters.outer, x, turn)

    def _head(self, outer: dict[str, Array], x: Array, turn: Turn) -> tuple[Results, Array]:
        ops = cast(Ops, Head(self._plan, turn.picks.row))
        logits = models.family_of(self._plan.config).head(ops, outer, x)
        return sample(logits, turn), logits

    def _compile(self, function: Any, inputs: tuple[Any, ...], outputs: Any, donate: Any) -> Any:
        mapped = jax.shard_map(
            function, mesh=self.mesh, in_specs=_specs(inputs), out_specs=outputs, check_vma=False
        )
        options = None if self._plan.interpret else _OPTIONS.get(self._plan.device.isa)
        return jax.jit(mapped, donate_argnums=donate).lower(*inputs).compile(options)

    def _turn(self, bucket: Bucket) -> Turn:
        return packing.blank_turn(bucket.picks, self._plan.config.vocab_size)

    def _copied(self, arrays: Any) -> Any:
        return jax.tree.map(
            lambda x: ShapeDtypeStruct(x.shape, x.dtype, sharding=self.everywhere), arrays
        )

    def _split(self, share: Array, axis: int) -> Any:
        shape = [size * self.mesh.size if i == axis else size for i, size in enumerate(share.shape)]
        sharding = NamedSharding(self.mesh, PartitionSpec(*[None] * axis, RANKS))
        return ShapeDtypeStruct(shape, share.dtype, sharding=sharding)


def _specs(shapes: Any) -> Any:
    return jax.tree.map(lambda x: x.sharding.spec, shapes)
