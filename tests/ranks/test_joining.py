"""The parts that ranks are joined and placed by, with threads for processes."""

import functools
import math
import os
import pickle
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import combinations

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ranks.test_shards import GPTQ, LLAMA, plan_for

from octavo import OctavoError
from octavo.distributed import cores, messages, placement, rendezvous
from octavo.distributed.host_transports import SharedMemory
from octavo.distributed.messages import Hello, Placement
from octavo.distributed.placement import Node
from octavo.spec.batch import Batch, LogitsRequest, Penalties, SamplingMetadata, Segment

KEY = bytes(range(rendezvous.KEY_BYTES))


@pytest.mark.parametrize(("ranks", "spin"), [(2, True), (3, False), (5, False)])
def test_shared_memory_sums_in_the_order_of_the_ranks_at_any_size(ranks, spin):
    ends = {}
    for a, b in combinations(range(ranks), 2):
        ends[a, b], ends[b, a] = socket.socketpair()
    rng = np.random.default_rng(0)
    shapes = [(1, 1), (3, 90), (91, 91), (256, 256), (1, 3), (700, 211), (2, 5)] * 2
    inputs = [rng.normal(size=(ranks, *shape)).astype(np.float32) for shape in shapes]

    def run(own):
        communicator = SharedMemory(
            own, [ends[own, each] for each in range(ranks) if each != own], spin
        )
        results = []
        for values in inputs:
            x, out = values[own].copy(), np.empty_like(values)
            communicator.gather(x, out)
            communicator.reduce(x)
            results.append((x, out))
        return results

    with ThreadPoolExecutor(ranks) as threads:
        for results in threads.map(run, range(ranks)):
            for (total, gathered), values in zip(results, inputs, strict=True):
                assert np.array_equal(gathered, values)
                assert np.array_equal(total, functools.reduce(np.add, values))
    for each in ends.values():
        each.close()


def test_only_those_with_the_key_get_in_and_nobody_holds_up_the_rendezvous():
    listener = socket.create_server(("127.0.0.1", 0), backlog=512)
    address = listener.getsockname()
    with ThreadPoolExecutor(1) as threads, ExitStack() as stack:

        def connect():
            return stack.enter_context(socket.create_connection(address, 30))

        admitted = threads.submit(rendezvous.accept_ranks, listener, KEY, {0, 1})
        strangers = [connect() for _ in range(300)]  # silent, and more than it keeps waiting
        connect().close()
        strangers[-1].sendall(KEY[:5])
        strangers[-2].sendall(b"GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n")
        strangers += [
            rendezvous.greet(connect(), bytes(32), 0),
            rendezvous.greet(connect(), KEY, 2),
        ]
        for index in (1, 0):
            rendezvous.greet(connect(), KEY, index).sendall(bytes([index]))
        joined = admitted.result(30)
        for index, connection in joined.items():
            assert stack.enter_context(connection).recv(1) == bytes([index])
        assert sorted(joined) == [0, 1]
        for stranger in strangers:
            with suppress(ConnectionResetError):
                assert stranger.recv(1) == b""
    assert listener.fileno() == -1


def test_plans_and_batches_arrive_as_they_were_sent():
    config = LLAMA | {"quantization_config": GPTQ}
    plan = plan_for(config, tensor_parallel_size=2, kv_cache_dtype="k=int8,v=fp8")
    draw = SamplingMetadata(
        b"\x05", [(1, -math.inf)], Penalties(1.1, 0.0, 2.0, [3, 4], 1), np.float32(0.5)
    )
    logits_requests = [LogitsRequest(0, 7, 20), LogitsRequest(1, draw)]
    batch = Batch([np.int64(1), 2], [Segment(3, 2, [[9]])], logits_requests, [(1, 0)])
    for message in (messages.Allocate(1, plan), messages.Execute(2, batch, True)):
        assert messages.TO_RANK.decode(messages.encode(message)) == message
    with pytest.raises(msgspec.MsgspecError):
        messages.TO_RANK.decode(pickle.dumps(batch))


@given(st.lists(st.binary(max_size=20), max_size=5), st.integers(1, 40))
def test_frames_are_whole_however_the_stream_is_cut(items, step):
    stream, buffer, taken = b"".join(map(messages.frame, items)), bytearray(), []
    for start in range(0, len(stream), step):
        buffer += stream[start : start + step]
        while (data := messages.take_frame(buffer)) is not None:
            taken.append(data)
    assert (taken, buffer) == (items, b"")


@given(st.lists(st.integers(1, 9), min_size=1, max_size=5), st.data())
def test_each_rank_gets_cores_of_its_own_within_a_numa_node_or_whole_nodes(sizes, data):
    nodes = tuple(tuple(range(10 * at, 10 * at + size)) for at, size in enumerate(sizes))
    ranks = data.draw(st.integers(1, sum(sizes)))
    shares = cores.share(nodes, ranks)
    assert len(shares) == ranks
    assert all(shares)
    assert sum(shares, ()) == sum(nodes, ())
    for share in shares:
        touched = [node for node in nodes if set(node) & set(share)]
        assert len(touched) == 1 or share == sum(touched, ())


def test_the_threads_of_a_core_stay_together(tmp_path, monkeypatch):
    for cpu in range(8):
        (tmp_path / f"cpu{cpu}/node{cpu % 4 // 2}").mkdir(parents=True)
        (topology := tmp_path / f"cpu{cpu}/topology").mkdir()
        (topology / "thread_siblings_list").write_text(f"{cpu % 4},{cpu % 4 + 4}\n")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2, 4, 5, 6, 7})
    assert cores.usable(tmp_path) == ((0, 4, 1, 5), (2, 6, 7))
    assert cores.siblings(tmp_path) == {4, 5, 6}


@pytest.mark.parametrize(
    ("cpus", "threads", "each"),
    [(4, None, 2), (8, None, 2), (2, None, 1), (8, 8, 4)],
    ids=["children", "Ray counts threads", "a quota", "asked for"],
)
def test_each_rank_gets_a_numa_node_and_a_thread_for_each_physical_core(cpus, threads, each):
    numa = ((0, 4, 1, 5), (2, 6, 3, 7))
    sent = messages.encode(Hello(1, "x", numa, (), frozenset(range(4, 8))))
    hellos = [msgspec.msgpack.decode(sent, type=Hello)] * 2
    placements = placement.place(plan_for(LLAMA), [Node("a", "host", cpus)] * 2, hellos, threads)
    assert placements == [Placement(node if threads else node[::2], each) for node in numa]


@pytest.mark.parametrize(
    ("nodes", "machines", "cpus", "threads", "expected"),
    [
        ("aa", "xx", 4, None, [((0, 1), 2), ((2, 3), 2)]),
        ("aa", "xx", 4, 2, [((0, 1), 1), ((2, 3), 1)]),
        ("aa", "xx", 2, None, [((0, 1), 1), ((2, 3), 1)]),  # a quota
        ("ab", "xx", 4, None, [((0, 1), 2), ((2, 3), 2)]),
        ("ab", "xy", 4, None, [((0, 1, 2, 3), 4)] * 2),
        ("aa", "xx", 1, None, [((), 1)] * 2),
        ("aaabb", "xxxxx", 4, None, [((), 1)] * 5),
    ],
)
def test_ranks_share_cores_only_if_they_must(caplog, nodes, machines, cpus, threads, expected):
    hellos = [Hello(1, machine, ((0, 1, 2, 3),), ()) for machine in machines]
    placements = placement.place(
        plan_for(LLAMA), [Node(n, "host", cpus) for n in nodes], hellos, threads
    )
    assert placements == [Placement(*each) for each in expected]
    assert ("ranks share" in caplog.text) == (not expected[0][0])


def test_a_rank_sees_the_gpus_of_its_node_and_uses_its_own():
    plan = plan_for(LLAMA)
    plan = replace(plan, device=replace(plan.device, backend="gpu"))
    nodes = [Node(each, each, 1) for each in "aab"]
    placements = placement.place(plan, nodes, [Hello(1, "", (), (gpu,)) for gpu in "530"], None)
    assert [each[2:] for each in placements] == [(0, ("5", "3")), (1, ("5", "3")), (0, ("0",))]
    placements = placement.place(plan, nodes[:2], [Hello(1, "", (), ())] * 2, None)
    assert [each[2:] for each in placements] == [(0, ()), (1, ())]


def test_a_node_too_small_for_its_ranks_is_named():
    plan = plan_for(LLAMA)
    small, large = (Node(n, n, 1, k * plan.peak_bytes) for n, k in (("small", 1), ("large", 2)))
    placement.check_memory(plan, [small, large, large])
    with pytest.raises(OctavoError, match="the 2 ranks on small need"):
        placement.check_memory(plan, [small, small, large])
