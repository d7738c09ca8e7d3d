"""The programs that the device runs: the step, the head alone for logits that it leaves over, the
hidden states of the last step, a step that shows its insides, the loading of an adapter, and the
copies of blocks and slots."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from octavo.backends import sizes
from octavo.backends.tpu import adapters, cache, layers, layout, packing, states, weights
from octavo.backends.tpu.cache import Constants, Store
from octavo.backends.tpu.layout import Bucket
from octavo.backends.tpu.ops import RANKS, Rows
from octavo.backends.tpu.sampling import Results, SamplingChunk, sample
from octavo.backends.tpu.transfers import Shelf
from octavo.backends.tpu.walks import Segments
from octavo.backends.tpu.weights import Parameters, spread
from octavo.spec.batch import INSPECTED_TOKENS
from octavo.spec.plan import Plan

# Or XLA copies all the layers' weights into another tiling, in every step.
_OPTIONS = {"v7x": {"xla_tpu_control_large_2nd_minor_layout_for_x16": False}}


class State(NamedTuple):
    """What a step changes in place."""

    cache: dict[str, Store]
    stream: Any  # the last layer's output, which later chunks of the head read
    tokens: Any  # the step's input with the carried tokens filled in, which they read too
    drawn: Any  # the token of each logits request, for the next step to carry
    recurrent: states.States | None = None
    adapters: Any = None  # the slot of each row of `stream`, if the model has slots

    @property
    def for_head(self) -> "State":
        return self._replace(cache={}, recurrent=None)


class Programs:
    """Compiles from shapes alone, so that it needs neither the weights nor the chip."""

    def __init__(self, plan: Plan, devices: list[Any]) -> None:
        self.plan, config = plan, plan.config
        self.mesh = mesh = Mesh(np.array(devices), (RANKS,))
        self.everywhere = NamedSharding(mesh, PartitionSpec())
        self.buckets = layout.buckets(plan)
        self.inspected = Bucket(INSPECTED_TOKENS, min(plan.max_num_seqs, INSPECTED_TOKENS))
        self.hidden_width = sizes.cut_at_logits(config.graph)[0].output.width
        self.samples = config.graph.head is not None
        self.parameters = weights.shapes(plan, mesh)
        self._specs = cache.specs_of(plan).values()
        by_head = NamedSharding(mesh, PartitionSpec(None, None, RANKS))
        self.constants = _shapes(cache.constants(plan), by_head)
        largest, width = self.buckets[-1], layers.parts_of(plan)[0].output.width
        left = (
            ShapeDtypeStruct((largest.tokens, width), np.float32),
            ShapeDtypeStruct((largest.tokens,), np.int32),
            ShapeDtypeStruct((largest.tokens + largest.logits_rows,), np.int32),  # with padding
        )
        stores, recurrent = (
            spread(cache.shapes(plan), mesh, 2),
            spread(states.shapes(plan), mesh, 1),
        )
        self.state = State(stores, *self._copied(left))._replace(recurrent=recurrent)
        if config.adapter_slots:
            self.state = self.state._replace(adapters=self.state.tokens)
        extents = {"cache": cache.extents(plan), "recurrent": states.extents(plan)}
        self.shelves = {  # by the field of `State`
            name: Shelf(jax.tree.leaves(getattr(self.state, name)), jax.tree.leaves(each))
            for name, each in extents.items()
            if each
        }
        self.complete = False  # whether all that serving needs is compiled
        self.step = functools.cache(self._compile_step)
        self.head = functools.cache(self._compile_head)
        self.hidden = functools.cache(self._compile_hidden)
        self.inspection = functools.cache(self._compile_inspection)
        self.insertion = functools.cache(self._compile_insertion)
        self.take = functools.cache(self._compile_take)
        self.put = functools.cache(self._compile_put)

    def beside_steps(self) -> list[Callable[[], Any]]:
        """The others that serving needs. A call compiles each."""
        counts = layout.hidden_counts(self.plan) if self.plan.encodes else []
        found: list[Callable[[], Any]] = [functools.partial(self.hidden, each) for each in counts]
        found += [functools.partial(f, x) for f in (self.take, self.put) for x in self.shelves]
        return (
            found + [self.head] * self.samples + [self.insertion] * bool(self.parameters.adapters)
        )

    def _compile_step(self, bucket: Bucket) -> Any:
        inputs = self._inputs(bucket, self._chunk(bucket) if self.samples else None)
        return self._compile(self._step, inputs, (_specs(self.state), PartitionSpec()), donate=2)

    def _compile_head(self) -> Any:
        own = self._copied((np.int32(0), self._chunk(self.buckets[-1])))
        inputs = (self.parameters, self.state.for_head, *own)
        return self._compile(self._head, inputs, PartitionSpec(), donate=())

    def _compile_hidden(self, rows: int) -> Any:
        def hidden(parameters: Parameters, state: State, selected: Array) -> Array:
            return layers.finish(
                self.plan, parameters, state.stream, state.adapters, selected, True
            )

        inputs = self.parameters, self.state.for_head, self._copied(np.zeros(rows, np.int32))
        return self._compile(hidden, inputs, PartitionSpec(), donate=())

    def _compile_insertion(self) -> Any:
        def insert(stacks: Any, new: Any, slot: Array) -> Any:
            return {name: adapters.insert(stacks[name], new[name], slot) for name in stacks}

        stacks, count = self.parameters.adapters, self.plan.config.adapter_slots
        new = {name: adapters.one_slot(each, count) for name, each in stacks.items()}
        inputs = stacks, new, self._copied(np.int32(0))
        return self._compile(insert, inputs, _specs(stacks), donate=0)

    def _compile_take(self, name: str) -> Any:
        shelf = self.shelves[name]

        def take(state: State, starts: list[Array]) -> list[Array]:
            return shelf.take(jax.tree.leaves(getattr(state, name)), starts)

        inputs = self.state, self._copied(shelf.starts([0]))
        return self._compile(take, inputs, _specs(shelf.pieces), donate=())

    def _compile_put(self, name: str) -> Any:
        shelf = self.shelves[name]

        def put(state: State, starts: list[Array], pieces: list[Array]) -> tuple[State, Array]:
            """Also gives something to wait for, which no later step takes over."""
            arrays, tree = jax.tree.flatten(getattr(state, name))
            changed = tree.unflatten(shelf.put(arrays, starts, pieces))
            return state._replace(**{name: changed}), starts[0][0]

        inputs = self.state, self._copied(shelf.starts([0])), shelf.pieces
        return self._compile(put, inputs, (_specs(self.state), PartitionSpec()), donate=0)

    def _compile_inspection(self) -> Any:
        inputs = self._inputs(self.inspected, np.zeros(INSPECTED_TOKENS, np.int32))
        outputs = (_specs(self.state), PartitionSpec(), PartitionSpec(None, None, RANKS))
        return self._compile(self._inspect, inputs, outputs, donate=2)

    def _inputs(self, bucket: Bucket, head_inputs: Any) -> tuple[Any, ...]:
        tokens = packing.blank_tokens(self.plan, bucket)
        return self.parameters, self.constants, self.state, *self._copied((*tokens, head_inputs))

    def _step(
        self,
        parameters: Parameters,
        constants: Constants,
        state: State,
        rows: Rows,
        segments: Segments,
        chunk: SamplingChunk | None,
    ) -> tuple[State, tuple[Results, Array] | Array]:
        """Without a head, its result is only something to wait for."""
        rows = _fill_carried(rows, state.drawn)
        inputs = parameters, constants, rows, segments, state.cache, state.recurrent
        x, stores, recurrent, _ = layers.run(self.plan, *inputs, None)
        own = state._replace(stream=x, tokens=rows.tokens, adapters=rows.adapters)
        drawn, output = self._head(parameters, own, 0, chunk) if chunk else (state.drawn, x[0])
        stream, tokens, slots = jax.tree.map(
            lambda kept, new: lax.dynamic_update_slice_in_dim(kept, new, 0, 0),
            (state.stream, state.tokens, state.adapters),
            (x, rows.tokens, rows.adapters),
        )
        return State(stores, stream, tokens, drawn, recurrent, slots), output

    def _head(
        self, parameters: Parameters, state: State, start: Array | int, chunk: SamplingChunk
    ) -> tuple[Array, tuple[Results, Array]]:
        """The chunk has the step's logits requests from `start` on. Also gives the new `drawn`."""
        selected = chunk.sampling.row
        logits = layers.finish(self.plan, parameters, state.stream, state.adapters, selected)
        results = sample(logits, chunk, state.tokens[selected])
        return lax.dynamic_update_slice(state.drawn, results.token, (start,)), (results, logits)

    def _inspect(
        self,
        parameters: Parameters,
        constants: Constants,
        state: State,
        rows: Rows,
        segments: Segments,
        selected: Array,
    ) -> tuple[State, Array, Array | None]:
        plan, widest = self.plan, max(sum(spec.sections) for spec in self._specs)
        blank = jnp.zeros((plan.config.layers, INSPECTED_TOKENS, widest))
        rows = _fill_carried(rows, state.drawn)
        inputs = parameters, constants, rows, segments, state.cache, state.recurrent
        x, stores, recurrent, heads = layers.run(plan, *inputs, blank)
        logits = layers.finish(plan, parameters, x, rows.adapters, selected)
        return state._replace(cache=stores, recurrent=recurrent), logits, heads

    def _compile(self, function: Any, inputs: tuple[Any, ...], outputs: Any, donate: Any) -> Any:
        mapped = jax.shard_map(
            function, mesh=self.mesh, in_specs=_specs(inputs), out_specs=outputs, check_vma=False
        )
        options = None if self.plan.interpret else _OPTIONS.get(self.plan.device.isa)
        return jax.jit(mapped, donate_argnums=donate).lower(*inputs).compile(options)

    def _chunk(self, bucket: Bucket) -> SamplingChunk:
        return packing.blank_chunk(bucket.logits_rows, self.plan.config.vocab_size)

    def _copied(self, arrays: Any) -> Any:
        return _shapes(arrays, self.everywhere)


def _shapes(arrays: Any, sharding: NamedSharding) -> Any:
    return jax.tree.map(lambda x: ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), arrays)


def _fill_carried(rows: Rows, drawn: Array) -> Rows:
    carried = jnp.maximum(drawn[jnp.maximum(~rows.tokens, 0)], 0)  # NO_TOKEN counts as token 0
    return rows._replace(tokens=jnp.where(rows.tokens < 0, carried, rows.tokens))


def _specs(shapes: Any) -> Any:
    return jax.tree.map(lambda x: x.sharding.spec, shapes)
