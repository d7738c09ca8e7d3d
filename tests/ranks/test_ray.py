import socket
import sys

import pytest
from ranks import on_ray
from ranks.rig import ODD, logprobs, offline, start
from support import SMOL

from octavo import OctavoError


@pytest.fixture(scope="module")
def odd(random_model):
    model = random_model("qwen2", **ODD)
    with start(model) as llm:
        return model, logprobs(llm)


def test_a_local_ray_gives_one_process_s_logprobs_and_ends(odd):
    with start(SMOL) as llm:
        smol = logprobs(llm)
    cases = [(odd[0], 2, 2, odd[1]), (SMOL, 3, 1, smol), (SMOL, 1, 2, smol)]
    assert offline(on_ray.local_ray, cases).stdout == ""


def test_a_missing_ray_or_cluster_is_named(odd, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for address in (f"127.0.0.1:{closed.getsockname()[1]}", "127.0.0.1:x", "ray://127.0.0.1:1"):
            monkeypatch.setenv("RAY_ADDRESS", address)
            with pytest.raises(OctavoError, match=f"RAY_ADDRESS.*{address}"):
                start(odd[0], tp=2, **on_ray.RAY)
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(OctavoError, match=r"octavo\[distributed\]"):
        start(odd[0], tp=2, **on_ray.RAY)


@pytest.mark.exhaustive
def test_two_nodes_serve_and_a_killed_or_stopped_rank_ends_all(odd):
    offline(on_ray.two_nodes, *odd)


@pytest.mark.exhaustive
def test_a_model_that_a_node_lacks_is_named(tmp_path):
    changes = {"HF_HOME": tmp_path, "HF_HUB_CACHE": tmp_path}
    offline(on_ray.faulty_node, changes, rf"rank \d .* cannot start: cannot load {SMOL}")


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("import octavo; octavo.__version__ = '0.0.1'", r"rank \d .* has Octavo '0.0.1'"),
        ("import sys; sys.modules['octavo'] = None", r"rank \d .* cannot start: .*octavo"),
    ],
)
def test_a_node_with_another_octavo_or_none_is_named(tmp_path, code, words):
    (tmp_path / "sitecustomize.py").write_text(code)
    offline(on_ray.faulty_node, {"PYTHONPATH": tmp_path}, words)


@pytest.mark.exhaustive
def test_the_plan_is_for_the_gpus_that_the_workers_would_get(tmp_path):
    offline(on_ray.gpu_workers, tmp_path)


@pytest.mark.exhaustive
def test_a_cluster_with_too_few_gpus_is_refused():
    offline(on_ray.too_few_gpus)


@pytest.mark.exhaustive
def test_a_killed_server_takes_its_local_ray_along():
    offline(on_ray.killed_server)


@pytest.mark.exhaustive
def test_replicas_behind_ray_serve_share_the_traffic():
    offline(on_ray.replicas)
