"""Opens --kv-cache-dir, under the identity of all that a block's bits depend on."""

import hashlib
from dataclasses import replace

from msgspec import msgpack

from octavo.checkpoint.source import Source
from octavo.distributed import messages
from octavo.distributed.fingerprint import Digests, Fingerprint
from octavo.distributed.ranks import Ranks
from octavo.kv_cache.disk import Disk, open_store, surviving
from octavo.kv_cache.store import Entry
from octavo.planning.tiers import most_known
from octavo.spec.batch import Backend
from octavo.spec.options import EngineOptions
from octavo.spec.plan import Plan

_DIGESTS = b"digests"  # the identity and the name of the entry that has those of weights' files
_MOST_DIGESTS = 1024
_NEVER_EVICTED = 2**62


class Persistence:
    """Make it before the weights are loaded. It refuses a folder that cannot work."""

    def __init__(self, folder: str, options: EngineOptions, source: Source) -> None:
        self._store = open_store(folder, options.kv_cache_dir_size)
        self._fingerprint = Fingerprint(source, options.dummy_weights)
        self._cluster = options.uses_ray

    def open(self, plan: Plan, backend: Backend) -> Disk:
        known: Digests = {}
        with surviving(self._store):
            (data,) = self._store.read(_DIGESTS, [_DIGESTS])
            known = msgpack.decode(data) if data else {}
        if self._cluster and isinstance(backend, Ranks):  # each node has files of its own
            taken = backend.fingerprints(known)
        else:
            taken = [self._fingerprint.take(plan, known)]
        learnt = {stamp: digest for _, each in taken for stamp, digest in each.items()}
        if learnt.keys() - known.keys():
            latest = dict([*known.items(), *learnt.items()][-_MOST_DIGESTS:])
            entry = Entry(msgpack.encode(latest), _NEVER_EVICTED)
            with surviving(self._store):
                self._store.write(_DIGESTS, {_DIGESTS: entry})
        parts = messages.encode((_essence(plan), [digest for digest, _ in taken]))
        most = most_known(plan.disk_bytes, plan.block_bytes)
        return Disk(self._store, hashlib.sha256(parts).digest(), most)


def _essence(plan: Plan) -> Plan:
    """Without what only sizes the engine or schedules its work. So a new field counts unless it is
    named here, which at worst costs a hit. Adapters and salts are in the blocks' hashes."""
    device = plan.device
    return replace(
        plan,
        config=replace(plan.config, draft=None, warnings=()),
        device=replace(
            device,
            isa="" if device.is_host else device.isa,  # the fingerprint has what `auto` became
            memory_bytes=0,
            threads=0,
            free_bytes=None,
            limit="",
            torch_bytes=0,
            warnings=(),
        ),
        states=plan.states and plan.states._replace(slots=0, slot_bytes=0),
        blocks=0,
        block_bytes=0,
        max_model_len=0,
        max_num_seqs=0,
        max_num_batched_tokens=0,
        chunked_prefill=True,
        by_priority=False,
        weights_bytes=0,
        working_bytes=0,
        runtime_bytes=0,
        adapters_bytes=0,
        request_bytes=0,
        offload_bytes=0,
        disk_bytes=0,
        warnings=(),
        kv_bits=0.0,
        kv_reason="",
        speculation=None,
        encodes=False,
        draft_tokens=0,
        draft=None,
    )
