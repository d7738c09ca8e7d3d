import json
import socket
import subprocess

import pytest
from server.harness import ENVIRONMENT, HELLO, TINY, command, eventually, run


def line(custom_id, url="/v1/completions", **body):
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body}).encode()


def results(path):
    return [json.loads(each) for each in path.read_text().splitlines()]


def test_chat_remembers_the_conversation(smol_server):
    flags = ["--url", f"{smol_server.url}/v1", "--temperature", 0, "--max-tokens", 12]
    result = run("chat", *flags, input="My name is Ann.\n\nWhat is my name?\n")
    messages = []
    for question in ("My name is Ann.", "What is my name?"):
        messages.append({"role": "user", "content": question})
        answer = smol_server.chat(messages, max_tokens=12).choices[0].message.content
        messages.append({"role": "assistant", "content": answer})
    assert result.stdout == f"{messages[1]['content']}\n{messages[3]['content']}\n"


def test_chat_says_why_it_got_no_answer(gpt2_server):
    result = run("chat", "--url", gpt2_server.url, "--api-key", "first", "-q", "Hi")
    assert (result.returncode, "no chat template" in result.stderr) == (2, True)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        result = run("chat", "--url", f"127.0.0.1:{deaf.getsockname()[1]}")
    assert (result.returncode, "octavo serve" in result.stderr) == (2, True)


@pytest.mark.parametrize("endpoint", ["/v1/completions", "/v1/chat/completions"])
def test_bench_serve_counts_what_the_server_did(tiny_server, tmp_path, endpoint):
    before = tiny_server.metric("prompt_tokens_total")
    flags = ["--port", tiny_server.port, "--endpoint", endpoint, "--num-prompts", 6, "--ignore-eos"]
    flags += ["--random-input-len", 8, "--random-output-len", 5, "--request-rate", 50]
    flags += ["--max-concurrency", 2, "--save-result", "--result-dir", tmp_path]
    flags += ["--num-warmups", 2, "--burstiness", 0.5, "--goodput", "e2el:1e9", "--save-detailed"]
    flags += ["--metadata", "tp=1", "--header", "X-A=b", "--top-k", 1, "--disable-tqdm"]
    done = run("bench", "serve", *flags, "--ready-check-timeout-sec", 60)
    assert "Median TTFT" in done.stdout
    assert "Without effect here: --disable-tqdm" in done.stderr
    (saved,) = [json.loads(path.read_text()) for path in tmp_path.iterdir()]
    prompt_tokens = tiny_server.metric("prompt_tokens_total") - before - 2 * saved["input_lens"][0]
    assert (saved["tp"], saved["request_goodput"]) == ("1", saved["request_throughput"])
    assert saved["output_lens"] == [5] * 6
    assert all(saved["generated_texts"])
    assert saved["mean_e2el_ms"] == pytest.approx(saved["mean_ttft_ms"] + 4 * saved["mean_tpot_ms"])
    assert (saved["completed"], saved["failed"]) == (6, 0)
    assert saved["output_throughput"] * saved["duration"] == pytest.approx(30)
    assert saved["total_token_throughput"] * saved["duration"] == pytest.approx(30 + prompt_tokens)
    assert saved["p99_ttft_ms"] >= saved["median_ttft_ms"] > 0


def test_a_bad_line_of_a_batch_fails_alone(tiny_server, tmp_path):
    good = {"messages": HELLO, "max_tokens": 5, "temperature": 0}
    lines = [
        b"\xef\xbb\xbf" + line("chat", "/v1/chat/completions", **good),
        b"{not json",
        b"",
        line("latin", prompt="X").replace(b"X", b"\xe9"),
        line("url", "/v1/embeddings", input="a"),
        line("field", prompt="a", top_k=0.5),
        line("chat", prompt="a"),
        line("response", "/v1/responses", input="a", max_output_tokens=1),
        line("message", "/v1/messages", **good),
        line("last", prompt="a\u2028b", max_tokens=1),
    ]
    (tmp_path / "in").write_bytes(b"\r\n".join(lines))
    result = run("run-batch", *TINY, "-i", tmp_path / "in", "-o", tmp_path / "out")
    assert result.returncode == 0, result.stderr
    found = results(tmp_path / "out")
    assert [each["response"]["status_code"] for each in found] == [200, *[400] * 5, *[200] * 3]
    assert "; 5 failed" in result.stderr
    assert [each["custom_id"] for each in found] == [
        "chat",
        None,
        None,
        "url",
        "field",
        "chat",
        "response",
        "message",
        "last",
    ]
    assert found[4]["error"]["message"].startswith("line 6: top_k")
    served = tiny_server.ask("/v1/chat/completions", good)[1]
    assert found[0]["response"]["body"]["choices"] == served["choices"]


@pytest.mark.parametrize(("text", "words"), [("\n", "no requests"), ("[\n{}\n]", "JSON array")])
def test_a_file_that_is_no_batch_is_refused_whole(tmp_path, text, words):
    (tmp_path / "in").write_text(text)
    result = run("run-batch", *TINY, "-i", tmp_path / "in", "-o", tmp_path / "out")
    assert (result.returncode, words in result.stderr) == (2, True)


def test_an_interrupted_batch_keeps_its_results_and_resumes(tmp_path):
    lines = [line("slow", prompt="a", max_tokens=1500, ignore_eos=True), line("quick", prompt="b")]
    (tmp_path / "in").write_bytes(b"\n".join(lines))
    out = tmp_path / "out"
    arguments = ["run-batch", *TINY, "-i", tmp_path / "in", "-o", out]
    with subprocess.Popen(command(*arguments), env=ENVIRONMENT) as process:
        try:
            eventually(lambda: out.exists() and out.read_text().endswith("\n"))
        finally:
            process.kill()
    (kept,) = results(out)
    out.write_text(out.read_text() + '{"id": "cut o')
    assert run(*arguments).returncode == 0
    slow, quick = results(out)
    assert quick == kept
    assert slow["response"]["body"]["usage"]["completion_tokens"] == 1500
