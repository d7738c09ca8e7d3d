"""The extension refuses what would make a kernel read or write out of bounds."""

import os
import re
import signal
from unittest.mock import Mock

import numpy as np
import pytest

from octavo.backends.cpu import kernels
from octavo.spec.batch import LogitsRequest, Penalties, SamplingMetadata, Segment
from octavo.spec.errors import OctavoError


@pytest.fixture
def program(rig):
    """8 tokens a step, 10 in the vocabulary, 40 positions and 4 blocks."""
    r = rig(threads=2)
    x, out, sampled = r.rows(np.zeros((8, 48)))[0], r.operand(8, 16), r.rows(np.zeros((2, 48)))[0]
    r.program.embed(r.matrix(np.ones((10, 48))), x)
    r.program.embed_positions(r.matrix(np.ones((40, 48))), x)
    r.program.attend(x, r.cache("int8", 4, 16, 1, 16), 1.0, None, None, None, 0.0, None, False, out)
    r.program.select(x, sampled)
    r.program.sample(sampled)
    return r.program


GOOD = [Segment(0, 1, [[3]])]


@pytest.mark.parametrize(
    ("tokens", "segments", "logits_requests", "problem"),
    [
        ([10], GOOD, [], "vocabulary"),
        ([-1], GOOD, [], "vocabulary"),
        ([0] * 9, [Segment(0, 9, [[1]])], [], "too many"),
        ([0], [Segment(0, 1, [[4]])], [], "block is not"),
        ([0], [Segment(0, 1, [[-1]])], [], "block is not"),
        ([0], [Segment(0, 1, [])], [], "table is missing"),
        ([0], [Segment(16, 1, [[1]])], [], "too short"),
        ([0], [Segment(40, 1, [[1, 2, 3]])], [], "position"),
        ([0], [Segment(-1, 1, [[1]])], [], "position"),
        ([0], [Segment(2**31 - 1, 1, [[1]])], [], "position"),
        ([0], [Segment(0, 2, [[1]])], [], "do not match"),
        ([0, 0], GOOD, [], "do not match"),
        ([0], GOOD, [LogitsRequest(1, 0)], "no logits"),
        ([0], GOOD, [LogitsRequest(0, 48)], "vocabulary"),
        ([0], GOOD, [LogitsRequest(0, 0, -1)], "negative"),
        ([0], GOOD, [LogitsRequest(0, SamplingMetadata(allowed=b"\xff"))], "mask"),
        ([0], GOOD, [LogitsRequest(0, SamplingMetadata(bias=[(48, 1.0)]))], "vocabulary"),
        (
            [0],
            GOOD,
            [LogitsRequest(0, SamplingMetadata(penalties=Penalties(1, 0, 0, [-1], 0)))],
            "vocabulary",
        ),
    ],
)
def test_a_bad_batch_is_refused_and_the_next_runs(
    program, tokens, segments, logits_requests, problem
):
    with pytest.raises(ValueError, match=problem):
        program.run(tokens, segments, logits_requests)
    assert program.run([0], GOOD, [LogitsRequest(0, SamplingMetadata(bias=[(5, 1.0)]))])[0][0] == 5


def test_buffers_and_shapes_are_checked(rig):
    r = rig()
    native, little = r.native, np.zeros(64, np.uint8)
    x, matrix, rows = r.operand(4, 20), r.matrix(np.ones((8, 20))), r.rows(np.zeros((4, 8)))[0]
    cache, wide = r.cache("fp8_e4m3", 1, 16, 1, 4), r.rows(np.zeros((4, 9)))[0]

    def quantized(inputs, run, order):
        kinds, memory = native.Encoding, np.zeros(2**14, np.uint8)
        return native.Matrix(memory, kinds.FLOAT16, 8, inputs, False, kinds.INT4, run, True, order)

    for problem, call in [
        ("too small", lambda: native.Rows(little, 1, 17)),
        ("too small", lambda: native.Operand(little, 1, 1, r.dtype)),
        ("too small", lambda: native.Matrix(little, r.dtype, 1, 1, False)),
        (
            "too small",
            lambda: native.Cache(little, r.dtype, r.dtype, r.dtype, 16, 1, 1, np.ones(2, "f")),
        ),
        ("two scales", lambda: r.cache("int8", 1, 16, 2, 16, scales=[1, 1])),
        ("runs do not", lambda: quantized(40, 2, None)),
        ("order is out", lambda: quantized(2, 1, np.int32([0, 2]))),
        ("another type", lambda: r.program.linear(x, quantized(20, 1, None), None, rows)),
        ("heads do not", lambda: r.program.run([0], GOOD, [], np.ones(3, "f"))),
        ("out of range", lambda: native.Rows(little, -1, 1)),
        ("no cache", lambda: r.cache("int8", 1, 8, 1, 16)),
        ("outside", lambda: r.program.fill(matrix, 8, np.zeros((1, 80), np.uint8))),
        ("width", lambda: r.program.fill(matrix, 0, np.zeros((1, 40), np.uint8))),
        ("do not match", lambda: r.program.linear(r.operand(4, 21), matrix, None, rows)),
        ("differ", lambda: r.program.map(native.Arithmetic.ADD, rows, wide, 0, rows)),
        ("differ", lambda: r.program.activate(native.Activation.RELU, wide, rows)),
        ("differ", lambda: r.program.convert(x, rows)),
        ("outside", lambda: r.program.concat([(wide, 2, 8)], rows)),
        ("angles", lambda: r.program.rope(rows, rows, False, 4, rows)),
        ("do not match", lambda: r.program.norm(rows, np.ones(32, "f"), None, 0, rows, 3)),
        ("too short", lambda: r.program.linear(x, matrix, np.ones(8, "f"), rows)),
        (
            "do not match",
            lambda: r.program.attend(rows, cache, 1, 9, None, None, 0, None, False, x),
        ),
    ]:
        with pytest.raises(ValueError, match=problem):
            call()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_works_without_the_threads(program):
    if (child := os.fork()) == 0:
        os._exit(len(program.run([0], GOOD, [LogitsRequest(0, SamplingMetadata())] * 6)))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 6


def test_a_signal_cuts_a_long_step_short(rig):
    r = rig(threads=2)
    x, weight = r.operand(2000, 1024), r.matrix(np.ones((1024, 1024)))
    out, total = r.rows(np.zeros((2000, 1024)))
    for _ in range(5000):
        r.program.linear(x, weight, np.ones(1024, "f"), out, add=True)
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        with pytest.raises(KeyboardInterrupt):
            r.run(2000)
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert total.max() < 5000


@pytest.mark.parametrize(
    ("isa", "built", "granted", "outcome"),
    [
        ("auto", ["amx", "avx2"], True, "^amx$"),
        ("auto", ["amx", "avx2"], False, "^avx2$"),
        ("avx2", ["amx", "avx2"], None, "^avx2$"),
        ("amx", ["amx", "avx2"], False, "Linux refused AMX.*Choose from auto, avx2"),
        ("auto", ["amx"], False, "Linux refused AMX.*Install Octavo"),
        ("avx2", ["amx"], None, "avx2 are not built. Choose from auto, amx"),
        ("auto", [], None, "not built. Install Octavo"),
        ("neon", ["avx2"], None, "cannot run --cpu-isa neon"),
    ],
)
def test_an_instruction_set_is_chosen_or_refused(monkeypatch, isa, built, granted, outcome):
    detect = Mock(supported=lambda: ["amx", "avx2"], request_amx=Mock(return_value=granted))
    monkeypatch.setattr(kernels, "_module", lambda _: detect)
    monkeypatch.setattr(kernels, "supported", built.copy)
    try:
        said = kernels.choose(isa)
    except OctavoError as error:
        said = str(error)
    assert re.search(outcome, said)
    assert detect.request_amx.called == (granted is not None)
