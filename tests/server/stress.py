"""Sends costly requests to a real server under a memory cap, beside a bystander.

The cap is the plan's peak with the server's share: past it the server is killed, as by a kernel.
"""

import argparse
import json
import multiprocessing
import random
import re
import sys
import time
import urllib.request
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from server import costly
from server.harness import Server, eventually, run
from support import SMOL

CONTEXT = 8192
FLAGS = ["--kv-cache-dtype", "fp8", "--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
_ONE_TOKEN = {"prompt": "The tide came in", "max_tokens": 1, "temperature": 0, "logprobs": 5}
_BUSY = r"--request-memory-bytes|logprobs of prompts|Send it in parts|too long to tokenize"
_REFUSED = re.compile(rf"{_BUSY}|exceeds \d+ characters|the limit is|too complex|too ambiguous")
_FINISHED = rb'"finish_reason":"\w|"stop_reason":"\w+","stop_sequence"|"reasoning_tokens":'
_DEAD_END = re.compile("no token (could go on|is left)")  # bans and a grammar may leave none


@dataclass
class Report:
    outcomes: Counter
    bystanders: int
    worst_waits: dict
    peak_bytes: int
    planned_bytes: int
    rates: tuple  # tokens a second of an ordinary load, before and after

    @property
    def faults(self):
        return [name for name in self.outcomes if name.startswith("FAULT")]


def _bystand(url, end):
    """Runs in a process of its own, so that making the other requests does not delay it."""
    answers, waits = Counter(), {"/v1/completions": 0.0, "/health": 0.0}
    while True:
        for path, data in zip(waits, (json.dumps(_ONE_TOKEN).encode(), None), strict=True):
            began = time.monotonic()
            with urllib.request.urlopen(url + path, data, timeout=120) as response:
                answer = response.read()
            waits[path] = max(waits[path], time.monotonic() - began)
            if data:
                answers[json.dumps(json.loads(answer)["choices"])] += 1
        if time.monotonic() > end:
            return answers, waits
        time.sleep(0.05)


def _send(server, rng, patience):
    path, data, choices = costly.request(rng, CONTEXT)
    manner = rng.choices(["reads", "stalls its upload", "reads nothing"], [8, 1, 1])[0]
    sent, seconds = data[:-1] if manner == "stalls its upload" else data, rng.uniform(0, patience)
    with closing(server.open("POST", path, sent, {"Content-Length": str(len(data))})) as link:
        if manner != "reads":
            time.sleep(seconds)
            return manner
        end = time.monotonic() + seconds
        try:
            link.sock.settimeout(seconds + 0.01)
            response, answer = link.getresponse(), bytearray()
            while piece := response.read1(2**20):
                answer += piece
                if time.monotonic() > end:
                    raise TimeoutError
        except TimeoutError:
            return "hangs up"
    # These cut no prompt by tokens.
    if path in ("/v1/messages", "/v1/responses") and b"maximum context length" in answer:
        return "is refused with a fix"
    return _judge(response.status, answer, choices)


def _judge(status, answer, choices):
    if answer.startswith(b"data: "):
        if not answer.endswith(b"data: [DONE]\n\n"):
            return "FAULT: a stream was cut off"
        last = json.loads(answer.rsplit(b"data: ", 2)[1])
    elif answer.startswith(b"event: "):
        last = json.loads(answer.rsplit(b"\ndata: ", 1)[1])
    else:
        last = json.loads(answer)
    if error := last.get("error"):
        message = error["message"]
        if error["type"] == "rate_limit_error":
            return "is told to come back"
        expected = _REFUSED.search(message) or _DEAD_END.search(message)
        if error["type"] == "invalid_request_error" and expected:
            return "is refused with a fix"
        return f"FAULT: {error['type']} {message}"
    finished = len(re.findall(_FINISHED, answer))
    return "is answered" if (status, finished) == (200, choices) else "FAULT: choices were lost"


def _rate(server, salt):
    def tokens(index):
        fields = {"ignore_eos": True, "cache_salt": salt}
        return server.complete([100 + index] * 128, 64, **fields).usage.total_tokens

    began = time.monotonic()
    with ThreadPoolExecutor(32) as threads:
        return sum(threads.map(tokens, range(32))) / (time.monotonic() - began)


def _memory(processes, field):
    statuses = (Path(f"/proc/{pid}/status").read_text() for pid in processes)
    return sum(1024 * int(re.search(rf"{field}:\s+(\d+)", each)[1]) for each in statuses)


def stress(model, seed, clients, seconds, patience):
    plan = json.loads(run("plan", *model, *FLAGS, "--json").stdout)
    cap = plan["peak_bytes"] + plan["server_bytes"]
    spawn = multiprocessing.get_context("spawn")
    with (
        Server(*model, *FLAGS) as server,
        ProcessPoolExecutor(1, spawn) as apart,
        ThreadPoolExecutor(clients) as threads,
    ):
        processes = (server.process.pid, server.engine.pid)
        (alone,), _ = apart.submit(_bystand, server.url, 0).result()
        before = _rate(server, "before")
        end = time.monotonic() + seconds

        def client(index):
            rng, outcomes = random.Random(f"{seed} {index}"), Counter()
            while time.monotonic() < end:
                outcomes[_send(server, rng, patience)] += 1
            return outcomes

        bystander = apart.submit(_bystand, server.url, end)
        sending = [threads.submit(client, index) for index in range(clients)]
        while wait([bystander, *sending], timeout=0.05).not_done:
            if (used := _memory(processes, "VmRSS")) > cap:
                server.process.kill()
                raise MemoryError(f"the server took {used} bytes, and its plan has {cap}")
        outcomes = sum((each.result() for each in sending), Counter())
        answers, waits = bystander.result()
        eventually(server.idle)
        if answers.keys() != {alone}:
            outcomes["FAULT: the bystander's answer changed"] += 1
        if "Traceback" in server.log:
            outcomes[f"FAULT: {server.log[server.log.index('Traceback') :][:3000]}"] += 1
        rates = before, _rate(server, "after")
        return Report(outcomes, answers.total(), waits, _memory(processes, "VmHWM"), cap, rates)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--clients", type=int, default=6)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--patience", type=float, default=20, help="most seconds to a hang-up")
    given, flags = parser.parse_known_args()
    model = [SMOL, "--kv-cache-memory-bytes", "256M", *flags]
    report = stress(model, given.seed, given.clients, given.seconds, given.patience)
    for outcome, count in report.outcomes.most_common():
        print(f"{count:6} {outcome}")
    print(f"The bystander was answered {report.bystanders} times.")
    for path, seconds in report.worst_waits.items():
        print(f"Its worst wait for {path} was {seconds:.2f} s.")
    peak, planned = report.peak_bytes / 2**20, report.planned_bytes / 2**20
    print(f"The two processes' peaks add up to {peak:.0f} MiB, of {planned:.0f} in the plan.")
    print("An ordinary load ran at {:.0f} tokens/s before, and {:.0f} after.".format(*report.rates))
    sys.exit(bool(report.faults) or max(report.worst_waits.values()) >= 1)


if __name__ == "__main__":
    main()
