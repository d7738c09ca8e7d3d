"""Makes legal requests that combine fields near their limits, from a seed."""

import json
import string

from octavo.server.core import limits
from octavo.spec.sampling import MAX_CHOICES

VOCABULARY = 49_152  # SmolLM2's
DASHES = 423  # its token for "--"
_ANSWERED = ("/v1/chat/completions", "/v1/responses", "/v1/messages")
UNITS = ["many small words ", "1,", "語😀", "-", "<|im_start|>"]


def near(rng, most, least=1):
    """Often the limit itself, and else any order of magnitude below it."""
    return most if rng.random() < 0.3 else int(least * (most / least) ** rng.random())


def word(rng, length=8):
    return "".join(rng.choices(string.ascii_lowercase, k=length))


def text(rng, most_bytes):
    unit = rng.choice(UNITS)
    return unit * max(near(rng, most_bytes) // len(unit.encode()), 1)


def ids(rng, most):
    return rng.sample(range(20, VOCABULARY), min(near(rng, most), VOCABULARY - 20))


def schema(rng, properties):
    kinds = [{"type": "string"}, {"type": "integer"}, {"enum": [word(rng), word(rng)]}]
    fields = {word(rng): rng.choice(kinds) for _ in range(properties)}
    return {"type": "object", "properties": fields, "required": list(fields)}


def grammar(rng):
    rules = near(rng, 1000)
    chain = [f'r{i} ::= "{word(rng, 3)}" r{i + 1} | "."' for i in range(rules)]
    return rng.choice(
        [
            {"grammar": "\n".join(["root ::= r0", *chain, f'r{rules} ::= "."'])},
            {"grammar": "start: e\ne: e e | /[a-z ]/"},
            {"regex": rf"(\w{{1,20}} ?){{1,{near(rng, 30)}}}"},
            {"json": schema(rng, near(rng, 3000))},
            {"choice": [word(rng) for _ in range(near(rng, 10_000))]},
        ]
    )


def stops(rng):
    length = near(rng, limits.STOP_LENGTH - 8)
    strings = ["-" * length + word(rng) for _ in range(near(rng, limits.STOPS))]
    return {"stop": strings, "logit_bias": {DASHES: 100}}


def bad_words(rng):
    length = near(rng, 256)
    return {"bad_words": [word(rng, length) for _ in range(near(rng, limits.BAD_WORDS))]}


SAMPLING = [
    stops,
    bad_words,
    lambda rng: {"n": near(rng, MAX_CHOICES)},
    lambda rng: {"n": near(rng, MAX_CHOICES)},
    lambda rng: {"stop_token_ids": ids(rng, 49_000), "min_tokens": 1},
    lambda rng: {"allowed_token_ids": ids(rng, VOCABULARY)},
    lambda rng: {"logit_bias": dict.fromkeys(ids(rng, VOCABULARY), 1)},
    lambda rng: {"repetition_penalty": 1.1, "frequency_penalty": 0.5, "top_p": 0.9},
    lambda rng: {"structured_outputs": grammar(rng)},
    lambda rng: {"prompt_logprobs": near(rng, 20)},
    lambda rng: {"prediction": {"content": text(rng, 2**19)}},
    lambda rng: {"return_token_ids": True},
    lambda rng: {"echo": True},
    lambda rng: {"stream": True},
]
_OF_CHOICES = ["n", "echo", "return_token_ids", "truncate_prompt_tokens", "prompt_logprobs"]
_OF_CHOICES += ["logprobs", "top_logprobs", "logprob_token_ids"]
_TEXT_BYTES = limits.BODY_BYTES - 3 * 2**20  # which leaves room for the other fields


def generation(rng, context):
    fields = {"max_tokens": near(rng, context // 2), "ignore_eos": True}
    for make in rng.sample(SAMPLING, rng.randint(1, 6)):
        fields |= make(rng)
    return fields | {"truncate_prompt_tokens": near(rng, context - fields["max_tokens"])}


def completion(rng, context):
    body = generation(rng, context)
    count = near(rng, limits.CHOICES // body.get("n", 1)) if rng.random() < 0.5 else 1
    if rng.random() < 0.5:
        body["prompt"] = [text(rng, _TEXT_BYTES // count)] * count
    else:
        body["prompt"] = [ids(rng, min(context, 1_800_000 // count))] * count
    return "/v1/completions", body | {"logprobs": rng.choice([None, None, 0, 20])}


def chat(rng, context):
    body, turns = generation(rng, context), near(rng, 20_000)
    body["messages"] = [{"role": "user", "content": text(rng, _TEXT_BYTES // turns - 40)}] * turns
    if rng.random() < 0.4 and "structured_outputs" not in body:
        functions = [
            {"name": word(rng), "parameters": schema(rng, 3)}
            for _ in range(near(rng, limits.TOOLS))
        ]
        functions[0]["strict"] = rng.random() < 0.5
        body["tools"] = [{"function": each} for each in functions]
        body["tool_choice"] = rng.choice(["auto", "required"])
    listed = {"logprobs": True, "logprob_token_ids": ids(rng, limits.LOGPROB_TOKEN_IDS)}
    scores = rng.choices([{}, {"logprobs": True, "top_logprobs": 20}, listed], [3, 3, 1])[0]
    return "/v1/chat/completions", body | scores


def dialect(rng, context):
    """A chat as Responses or Messages have it, which cut no prompt by tokens."""
    body = chat(rng, context)[1]
    for name in _OF_CHOICES:
        body.pop(name, None)
    turns, functions = body.pop("messages"), [each["function"] for each in body.pop("tools", ())]
    if rng.random() < 0.7:  # so that it may fit the context
        turns = [{"role": "user", "content": text(rng, 200)}] * near(rng, 8)
    if rng.random() < 0.5:
        body |= {"input": turns, "tools": functions, "max_output_tokens": body.pop("max_tokens")}
        return "/v1/responses", body | {"truncation": "auto", "store": rng.random() < 0.7}
    tools = [each | {"input_schema": each.pop("parameters")} for each in functions]
    choice = {"type": "any" if body.get("tool_choice") == "required" else "auto"}
    path = "/v1/messages" + "/count_tokens" * (rng.random() < 0.2)
    return path, body | {"messages": turns, "tools": tools, "tool_choice": choice}


def tokenizing(rng, context):
    if rng.random() < 0.3:
        return "/detokenize", {"tokens": ids(rng, 1) * near(rng, limits.TOKENIZED)}
    return "/tokenize", {"prompt": text(rng, _TEXT_BYTES), "return_token_strs": rng.random() < 0.5}


def request(rng, context):
    """A route, the body as it is sent, and how many choices a whole answer has."""
    path, body = rng.choices([completion, chat, dialect, tokenizing], [5, 4, 4, 1])[0](rng, context)
    prompts = len(body["prompt"]) if path == "/v1/completions" else int(path in _ANSWERED)
    return path, json.dumps(body, ensure_ascii=False).encode(), prompts * body.get("n", 1)
