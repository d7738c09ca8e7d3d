"""Real servers for the tests, each on a free loopback port."""

import functools
import http.client
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import openai
import psutil
from huggingface_hub import hf_hub_download
from prometheus_client.parser import text_string_to_metric_families
from support import SMOL

ENVIRONMENT = os.environ | {"PYTHONPATH": str(Path(__file__).parent / "plain_install")}
# SmolLM2's tokenizer and template on one small layer of random weights.
TINY = [SMOL, "--load-format", "dummy", "--hf-overrides"]
TINY += [json.dumps({"num_hidden_layers": 1, "hidden_size": 72, "head_dim": 8})]
HELLO = [{"role": "user", "content": "Say hello."}]


def retagged(folder, tags):
    """Saves SmolLM2's tokenizer, with other texts for some of its special tokens."""
    for name in ("tokenizer.json", "tokenizer_config.json"):
        text = Path(hf_hub_download(SMOL, name)).read_text()
        for old, new in tags.items():
            text = text.replace(old, new)
        (folder / name).write_text(text)
    return folder


def command(*arguments):
    return [sys.executable, "-m", "octavo", *map(str, arguments)]


def run(*arguments, **settings):
    settings = {"capture_output": True, "text": True, "timeout": 120, "env": ENVIRONMENT} | settings
    return subprocess.run(command(*arguments), **settings)


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"still false after {seconds} s")
        time.sleep(0.02)
    return result


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Server:
    def __init__(self, *arguments, start=None, key=None, **settings):
        self.key = key
        self._log = tempfile.NamedTemporaryFile("a")  # noqa: SIM115
        flags = ["--port", "0", "--kv-cache-memory-bytes", "512M", *map(str, arguments)]
        if not flags[4].startswith("-"):
            flags.insert(0, flags.pop(4))
        self.process = subprocess.Popen(
            [*(start or command("serve")), *flags], stderr=self._log, env=ENVIRONMENT, **settings
        )

    def __enter__(self):
        try:
            eventually(lambda: "Serving" in self.log or self.process.poll() is not None, 600)
            assert self.process.poll() is None, self.log
        except BaseException:
            self.__exit__()
            raise
        self.url = re.search(r"Serving .* at (\S+)", self.log)[1]
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=self.key or "none", max_retries=0, timeout=120
        )
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.wait()

    @functools.cached_property
    def anthropic(self):
        import anthropic  # slow, and few tests need it

        key = self.key or "none"
        return anthropic.Anthropic(base_url=self.url, api_key=key, max_retries=0, timeout=120)

    @property
    def log(self):
        return Path(self._log.name).read_text()

    @property
    def port(self):
        return int(self.url.rsplit(":", 1)[1])

    @property
    def engine(self):
        (child,) = psutil.Process(self.process.pid).children()
        return child

    def complete(self, prompt, max_tokens=8, stream=False, **fields):
        fields = {"temperature": 0} | fields
        return self.client.completions.create(
            model="", prompt=prompt, max_tokens=max_tokens, stream=stream, extra_body=fields
        )

    def chat(self, messages=HELLO, stream=False, **fields):
        return self.client.chat.completions.create(
            model="", messages=messages, stream=stream, extra_body={"temperature": 0} | fields
        )

    def open(self, method, path, body=None, headers=None):
        """Sends a request as it is, and leaves the response unread."""
        if headers is None:
            headers = {"Authorization": f"Bearer {self.key}"}
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        connection.connect()
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
        connection.request(method, path, json.dumps(body) if type(body) is dict else body, headers)
        return connection

    def ask(self, path, body=None, headers=None, method=None):
        """The status, and the body as JSON or text."""
        method = method or ("GET" if body is None else "POST")
        with closing(self.open(method, path, body, headers)) as connection:
            response = connection.getresponse()
            text = response.read().decode()
        is_json = response.getheader("content-type") == "application/json"
        return response.status, json.loads(text) if is_json else text

    def samples(self):
        families = text_string_to_metric_families(self.ask("/metrics")[1])
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        (value,) = [
            each.value
            for each in self.samples()
            if each.name == f"vllm:{name}" and labels.items() <= each.labels.items()
        ]
        return value

    def idle(self):
        names = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
        return not any(map(self.metric, (*names, "request_memory_usage_perc")))

    @contextmanager
    def unharmed(self):
        """A request in flight and one sent afterwards get the answer that they would have had."""

        def answer():
            return self.complete("The tide", 24, ignore_eos=True).choices[0].text

        expected = answer()
        with ThreadPoolExecutor(1) as threads:
            in_flight = threads.submit(answer)
            yield
            assert in_flight.result() == answer() == expected
        eventually(self.idle)


def join_chat(chunks):
    """A stream of one choice, as `plain_chat` gives a whole answer."""
    content, reasoning, calls, reasons = "", "", [], []
    for choice in (choice for chunk in chunks for choice in chunk.choices):
        content += choice.delta.content or ""
        reasoning += getattr(choice.delta, "reasoning", "")
        for part in choice.delta.tool_calls or ():
            if part.id:
                calls.append([part.function.name, ""])
            calls[part.index][1] += part.function.arguments
        reasons += filter(None, [choice.finish_reason])
    (reason,) = reasons
    return content, reasoning, calls, reason


def plain_chat(answer):
    choice = answer.choices[0]
    message = choice.message
    calls = [[call.function.name, call.function.arguments] for call in message.tool_calls or ()]
    return message.content or "", getattr(message, "reasoning", ""), calls, choice.finish_reason


def chat_both_ways(server, *arguments, **fields):
    whole = plain_chat(server.chat(*arguments, **fields))
    assert join_chat(server.chat(*arguments, stream=True, **fields)) == whole
    return whole
