"""One back end that stands for all the ranks."""

import atexit
import secrets
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec import msgpack

from octavo.backends.shards import join_heads
from octavo.checkpoint.source import Source
from octavo.checkpoint.tensors import open_weights
from octavo.console import log, progress
from octavo.distributed import messages, placement, rendezvous, worker_group
from octavo.distributed.arrays import pack, unpack
from octavo.distributed.children import Children
from octavo.distributed.fingerprint import Digests
from octavo.distributed.messages import Array, Model
from octavo.distributed.worker import config_digest
from octavo.spec.adapters import Factors
from octavo.spec.batch import Batch, CacheReport, Encoded, Inspection, SamplerOutput
from octavo.spec.formats import KVFormat, name_layers
from octavo.spec.options import EngineOptions
from octavo.spec.plan import Plan
from octavo.spec.rank import Rank


class Ranks:
    overlaps = False

    def __init__(self, options: EngineOptions, plan: Plan, source: Source) -> None:
        self._plan = plan
        self._speaker = [plan.ranks - plan.tensor_parallel]  # the last stage's first rank
        model = _model(options, source)
        launcher: worker_group.Launcher
        if options.uses_ray:
            from octavo.distributed.cluster import Cluster

            launcher = Cluster(plan)
        else:
            open_weights(source, plan.config, model.dummy)  # downloads and checks them once
            launcher = Children(plan)
        on_gpu = not (plan.device.is_host or plan.interpret)
        self._workers = worker_group.WorkerGroup(launcher, on_gpu)
        finalizer = weakref.finalize(self, self._workers.close)
        try:
            hellos = self._workers.start()
            atexit.register(finalizer)  # after Ray's own, so that it runs first
            placements = placement.place(plan, launcher.nodes, hellos, options.cpu_threads)
            self._announce(placements)
            nodes = [node.id for node in launcher.nodes]
            key = secrets.token_bytes(rendezvous.KEY_BYTES)
            first, *_ = self._load(plan, model, placements, nodes, key)
        except BaseException:
            self.close()
            raise
        self.description = f"{plan.ranks} rank{'s' * (plan.ranks > 1)} of {first}"

    def measure(self) -> int | None:
        sizes = self._call(messages.Measure, answer=int | None)
        return max((each for each in sizes if each is not None), default=None)

    def allocate(self, plan: Plan) -> None:
        overlaps = self._call(messages.Allocate, plan, answer=bool)
        self.overlaps = all(overlaps) and plan.pipeline_parallel == 1

    def submit(self, batch: Batch) -> Callable[[], list[SamplerOutput]]:
        return self._execute(batch, False, list[SamplerOutput])

    def encode(self, batch: Batch) -> Callable[[], Encoded]:
        wait = self._execute(batch, True, tuple[list[SamplerOutput], Array])

        def handle() -> Encoded:
            sampled, hidden = wait()
            return Encoded(sampled, unpack(hidden))

        return handle

    def load_adapter(self, slot: int, factors: Mapping[str, Factors]) -> None:
        arrays = {site: (pack(a), pack(b)) for site, (a, b) in factors.items()}
        self._workers.tell(messages.LoadAdapter(0, slot, arrays))

    def inspect(self, batch: Batch, heads: bool = False) -> Inspection:
        parts = self._call(messages.Inspect, batch, heads, answer=tuple[Array | None, list[Array]])
        width, joined = self._plan.tensor_parallel, []
        specs = iter(self._plan.config.specs.values())
        for first in range(0, len(parts), width):
            layers = zip(*(layers for _, layers in parts[first : first + width]), strict=True)
            joined += [join_heads(next(specs), list(map(unpack, shares))) for shares in layers]
        return Inspection(unpack(parts[self._speaker[0]][0]), joined)

    def read_cache(self, blocks: Sequence[int], slots: Sequence[int]) -> Callable[[], list[bytes]]:
        _, wait = self._workers.ask(messages.ReadCache, blocks, slots, answer=list[bytes])
        return lambda: [msgpack.encode(shares) for shares in zip(*wait(), strict=True)]

    def write_cache(self, blocks: Mapping[int, bytes], slots: Mapping[int, bytes]) -> None:
        own = ({at: msgpack.decode(x) for at, x in each.items()} for each in (blocks, slots))
        self._workers.tell(messages.WriteCache(0, *own))

    def fingerprints(self, known: Digests) -> list[tuple[bytes, Digests]]:
        return self._call(messages.TakeFingerprint, known, answer=tuple[bytes, Digests])

    def cache_report(self) -> CacheReport:
        """With the bytes of the fullest rank."""
        reports = self._call(messages.Report, answer=CacheReport)
        stages = reports[:: self._plan.tensor_parallel]
        return CacheReport(
            KVFormat(tuple(layer for stage in stages for layer in stage.format.layers)),
            min(each.blocks for each in reports),
            max(each.bytes for each in reports),
        )

    def ready(self) -> None:
        self._call(messages.Ready, worker_group.HUNG_SECONDS)
        self._workers.patience = worker_group.HUNG_SECONDS

    def on_failure(self, callback: Callable[[], None]) -> None:
        self._workers.on_failure = callback

    def check(self) -> None:
        self._workers.check()

    def close(self) -> None:
        self._workers.close()

    def _execute(self, batch: Batch, encodes: bool, answer: Any) -> Callable[[], Any]:
        workers, hold = self._workers, self.overlaps
        ticket, wait = workers.ask(
            messages.Execute, batch, hold, encodes, answer=answer, ranks=self._speaker
        )

        def handle() -> Any:
            if hold:
                workers.tell(messages.Collect(ticket))
            return wait()[0]

        return handle

    def _call(self, kind: type, *fields: Any, answer: Any = None) -> list[Any]:
        return self._workers.ask(kind, *fields, answer=answer)[1]()

    def _announce(self, placements: list[messages.Placement]) -> None:
        for index, each in enumerate(placements):
            layers = name_layers(Rank.of(self._plan, index).layers)
            cores = f"{len(each.cores)} core{'s' * (len(each.cores) > 1)} of its own"
            log.info(
                "Started %s: %s",
                self._workers.name(index),
                layers + f", {cores}" * bool(each.cores),
            )

    def _load(self, *fields: Any) -> list[str]:
        _, wait = self._workers.ask(messages.Load, *fields, answer=str)
        with progress("Loading weights", 100) as advance:
            shown = 0

            def show() -> None:
                nonlocal shown
                percent = int(100 * sum(list(self._workers.loaded.values())) / self._plan.ranks)
                advance(percent - shown)
                shown = percent

            return wait(show)


def _model(options: EngineOptions, source: Source) -> Model:
    """Names the same files from any working directory, and the same commit on the hub."""
    name, revision = source.name, None
    if (folder := Path(name).expanduser()).is_dir():
        name = str(folder.absolute())
    elif config := source.find("config.json"):
        revision = config.parent.name
    cache = options.download_dir and str(Path(options.download_dir).expanduser().absolute())
    # Links between nodes are not encrypted, so there each has its own token.
    token = None if options.uses_ray else options.hf_token
    token = str(token) if token else token  # msgpack takes no subclass
    return Model(name, revision, cache, options.dummy_weights, config_digest(source), token)
