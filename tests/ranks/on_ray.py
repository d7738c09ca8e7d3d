"""The bodies of the tests that need Ray. `rig.offline` runs each in a process of its own."""

import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from unittest import mock

import psutil
import pytest
from ranks.rig import gap, logprobs, start
from support import SMOL

from octavo import OctavoError

RAY = {"distributed_executor_backend": "ray"}


def local_ray(cases):
    """Each case is a model, its sizes and its logprobs. The first keeps Ray up for the others."""
    handler, home = signal.getsignal(signal.SIGTERM), os.environ["HOME"]
    with ExitStack() as stack:
        for model, tp, pp, expected in cases:
            llm = start(model, tp, pp, **RAY)
            assert gap(logprobs(llm), expected) < 1e-4
            if model == cases[0][0]:
                stack.enter_context(llm)
            else:
                llm.close()
        processes = psutil.Process().children(recursive=True)
        assert sum("OctavoRank" in " ".join(_words(each)) for each in processes) >= 4
        ours = {os.getpid(), *(each.pid for each in processes)}
        listening = [c for c in psutil.net_connections() if c.status == "LISTEN" and c.pid in ours]
        exposed = [c for c in listening if not c.laddr.ip.endswith("127.0.0.1")]
        assert not [(c.laddr, _words(psutil.Process(c.pid))[:3]) for c in exposed], exposed
        assert (signal.getsignal(signal.SIGTERM), os.environ["HOME"]) == (handler, home)
    _await_end(processes)


def _words(process):
    with suppress(psutil.Error):
        return process.cmdline()
    return []


def _await_end(processes):
    _, alive = psutil.wait_procs(processes, 30, None)
    assert not [_words(each) for each in alive if _words(each)]  # a zombie has no words


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def _running(command, ready, environment):
    """Runs a command until the end of the block, from when it has printed `ready`."""
    from server.harness import eventually

    with tempfile.NamedTemporaryFile("a") as log:
        process = psutil.Popen(command, env=environment, stdout=log, stderr=log)
        try:
            eventually(
                lambda: ready in Path(log.name).read_text() or process.poll() is not None, 300
            )
            assert process.poll() is None, Path(log.name).read_text()
            yield process
        finally:
            for each in (
                [process, *process.children(recursive=True)] if process.poll() is None else []
            ):
                with suppress(psutil.Error):
                    each.kill()
            process.wait()


@contextmanager
def cluster(*others, gpus=0):
    """A head node, and one more with `gpus` for each set of environment variables. Yields their
    raylets."""
    from server.harness import ENVIRONMENT

    settings = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    settings |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": os.urandom(16).hex()}
    os.environ.update(settings)
    os.environ.setdefault("HF_HOME", str(Path.home() / ".cache/huggingface"))
    from ray.cluster_utils import Cluster

    sizes = {"num_cpus": 2, "resources": {"TPU": 0}, "include_dashboard": False}
    nodes, raylets = Cluster(), []
    with tempfile.TemporaryDirectory() as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        try:
            for changes in ({}, *others):
                with mock.patch.dict(os.environ, changes, HOME=home):
                    own = gpus * bool(raylets)
                    node = nodes.add_node(node_ip_address="127.0.0.1", num_gpus=own, **sizes)
                raylets.append(psutil.Process(node.all_processes["raylet"][0].process.pid))
            os.environ["RAY_ADDRESS"] = nodes.address
            ENVIRONMENT.update(settings, RAY_ADDRESS=nodes.address)
            yield raylets
        finally:
            nodes.shutdown()


def two_nodes(model, expected):
    from ranks.test_failures import check_server_fails
    from server.harness import Server

    flags = [SMOL, "--load-format", "dummy", "-pp", 2, "--distributed-executor-backend", "ray"]
    flags += ["--hf-overrides", '{"num_hidden_layers": 2, "hidden_size": 72, "head_dim": 8}']
    with cluster({}) as nodes:
        with start(model, 2, 2, **RAY) as llm:
            assert gap(logprobs(llm), expected) < 1e-4
        for stop in (False, True):
            with Server(*flags) as server:
                pids = re.findall(r"Started rank \d \(pid (\d+)", server.log)
                ranks = [psutil.Process(int(pid)) for pid in pids]
                homes = [{n.pid for n in nodes} & {p.pid for p in r.parents()} for r in ranks]
                assert len(homes[0] | homes[1]) == 2
                assert all(any("libtorch" in m.path for m in r.memory_maps()) for r in ranks)
                assert server.chat(max_tokens=8).usage.completion_tokens == 8
                check_server_fails(server, ranks[1], stop, [server.engine, *ranks])


def faulty_node(changes, words):
    with cluster(changes), pytest.raises(OctavoError, match=words):
        start(SMOL, pp=2, **RAY)


def gpu_workers(folder):
    """The head has no GPU. A worker has two, of which another job later holds one."""
    from octavo.planning.inputs import gather
    from octavo.spec.options import EngineOptions

    def worker(name, *free):
        rows = (f"{i}, GPU-{i}, 81559, {mib}, 9.0, {name}, Disabled" for i, mib in enumerate(free))
        (path := Path(folder, name, "nvidia-smi")).parent.mkdir()
        path.write_text("#!/bin/sh\n" + "".join(f"echo '{row}'\n" for row in rows))
        path.chmod(0o755)
        return {"PATH": f"{path.parent}:{os.environ['PATH']}"}

    def device(name, tp=1, pp=1):
        sizes = {"tensor_parallel_size": tp, "pipeline_parallel_size": pp}
        return gather(EngineOptions(SMOL, device=name, **sizes, **RAY))[1].device

    with cluster(worker("first", 100, 80000), gpus=2):
        import ray

        assert not ray.is_initialized()
        assert device("cuda", tp=2).free_bytes == 100 * 2**20
        assert not ray.is_initialized()
        on_cpu = device("auto")  # the nodes' PyTorch has no CUDA, where these tests run
        assert on_cpu.name == "first" or "there is a GPU (first)" in on_cpu.warnings[0]
        with pytest.raises(OctavoError, match=r"rank 0 .* cannot start: --device rocm: .* no AMD"):
            device("rocm")
        ray.init(os.environ.pop("RAY_ADDRESS"))  # the caller's own connection
        job = ray.remote(num_gpus=1, num_cpus=0)(
            type("Job", (), {"ids": lambda _: ray.get_gpu_ids()})
        )
        taken = job.remote()
        [held] = ray.get(taken.ids.remote())
        found = device("cuda")
        assert (found.isa, found.free_bytes) == ("sm_90", (80000, 100)[int(held)] * 2**20)
        assert ray.is_initialized()
        ray.shutdown()


def too_few_gpus():
    with cluster(), pytest.raises(OctavoError, match=r"needs 3 GPUs.* nodes have 0"):
        start(SMOL, tp=3, device="cuda", **RAY)


def killed_server():
    from server.harness import TINY, Server

    with Server(*TINY, "-tp", 3, "--distributed-executor-backend", "ray") as server:
        assert server.chat(max_tokens=2).choices
        processes = psutil.Process(server.process.pid).children(recursive=True)
    _await_end(processes)


def replicas():
    import openai
    from server.harness import HELLO, TINY, eventually

    def servers():
        return [each for each in head.children(recursive=True) if "--uds" in _words(each)]

    def chat(_):
        chunks = client.chat.completions.create(
            model=SMOL, messages=HELLO, max_tokens=50, temperature=0, stream=True
        )
        return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)

    root = Path(__file__).parents[2]
    flags = shlex.join([*TINY[1:], "--kv-cache-memory-bytes", "64M"])
    command = [sys.executable, "-c", "from ray.serve.scripts import cli; cli()"]
    run = ["run", "--app-dir", root, "examples.replicas:build", f"model={SMOL}", f"flags={flags}"]
    port = _free_port()
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
    with cluster() as [head], ExitStack() as stack:
        subprocess.run([*command, "start", f"--http-port={port}"], check=True)
        application = stack.enter_context(_running(command + run, "is ready", os.environ))
        assert len(servers()) == 2
        with ThreadPoolExecutor(8) as threads:
            [text] = set(threads.map(chat, range(32)))
        assert text
        for server in servers():
            path = _words(server)[-1]
            assert _generated(path) > 0
        with pytest.raises(openai.BadRequestError, match="top_p"):
            client.completions.create(model=SMOL, prompt="a", top_p=2)
        processes = servers()
        application.send_signal(signal.SIGINT)
        eventually(lambda: not any(map(_words, processes)))


def _generated(path):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(path)
        connection.sendall(b"GET /metrics HTTP/1.0\r\n\r\n")
        text = connection.makefile().read()
    return float(re.search(r"^vllm:generation_tokens_total\S* (\S+)", text, re.MULTILINE)[1])
