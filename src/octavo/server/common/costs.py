"""What a request takes of the budget, in both processes. Each estimate precedes its work.

`benchmarks/costs.py` shows them beside the memory that is really taken.
"""

from collections.abc import Hashable

import numpy as np

from octavo import grammars
from octavo.server.common import schemas
from octavo.server.core import limits
from octavo.server.core.budget import Pool, Share
from octavo.spec.errors import RequestError
from octavo.spec.plan import Plan
from octavo.spec.request import Grammar
from octavo.spec.sampling import SamplingParams
from octavo.spec.scores import SCORE_BYTES

BODY = "its body"
TEMPLATE = "the chat template"
ANSWER = "its answer"
TOKENIZER = "the tokenizer"
REQUEST_BYTES = 32 * 1024  # its connection's buffers and its tasks
ID_BYTES = 8

_VALUE = 120  # parsed, validated, and copied for a template
_OBJECT = 1200
_FEW_VALUES = 4096

_PROMPT = 3000
_CHOICE = 2000
_PROMPT_TOKEN = 16  # an array in each process, and the pickle between them
_RUNNING_TOKEN = 44  # a list of integers, for a choice that has begun
_PREDICTED_TOKEN = 8  # as a character of a string
_ANSWER_TOKEN = 9  # its id and its text
_USUAL_ANSWER = 4096  # tokens, if the request sets no limit; the claim grows with a longer one
_LISTED_ID = 150
_BIAS = 400
_STOP_BYTE = 48  # a state of the automaton
_BAD_WORD_BYTE = 200  # a token, at worst, in two spellings
_RANKED = 160  # a token and its logprob as a tuple, and as the sampler holds them
_KEPT_BYTE = 48
_POOLED_VALUE = 20  # float32 in each process, in a pickle and in the socket's buffers
_WRITTEN_VALUE = 24  # as base64, in the copies that one result takes to the socket
_WRITTEN_BYTE = 12
_BLOCK = 2000
_ENCODED_LOGPROB = 600  # those of one position are objects while they are written


def of_text(data: bytes | bytearray) -> int:
    """One emoji makes Python keep a whole string at four bytes a character."""
    narrow = data.isascii() and b"\\u" not in data
    return REQUEST_BYTES + (5 if narrow else 12) * len(data)


def of_values(data: bytes | bytearray) -> int:
    """Parsing holds the GIL, so its time is bounded here too."""
    counts = [data.count(each) for each in b"{[,:"]
    if sum(counts) > _FEW_VALUES:
        counts = _outside_strings(data, b"{[,:")
    (objects, lists, _, keys), values = counts, sum(counts)
    for count, most, what in (
        (values, limits.VALUES, "values"),
        (objects + lists, limits.CONTAINERS, "lists and objects"),
        (keys, limits.KEYS, "keys"),
    ):
        if count > most:
            raise RequestError(f"the request holds more than {most} JSON {what}. Split it.")
    return _VALUE * values + _OBJECT * objects


def of_fields(
    body: schemas.Generation, params: SamplingParams, prompts: int, plan: Plan
) -> dict[str, int]:
    """All that does not depend on the prompts' tokens, by the field to blame."""
    choices = prompts * params.n
    top = _entries(len(body.logprob_token_ids or ()) or params.logprobs, plan)
    tokens = choices * _length(body, params, plan)
    if body.stream:
        tokens = min(tokens, 2 * limits.UNREAD_TOKENS // max(top, 1))
    return {
        "n": _PROMPT * prompts + _CHOICE * choices,
        "logprobs" if top else "max_tokens": tokens * (_ANSWER_TOKEN + SCORE_BYTES * top)
        + _ENCODED_LOGPROB * top,
        "stop": _STOP_BYTE * sum(len(each.encode()) for each in params.stop or ()),
        "bad_words": _BAD_WORD_BYTE * sum(len(w.encode()) + 8 for w in params.bad_words or ()),
        "stop_token_ids": _LISTED_ID * len(params.stop_token_ids or ()),
        "allowed_token_ids": _LISTED_ID * len(params.allowed_token_ids or ()),
        "logit_bias": _BIAS * len(params.logit_bias or ()),
    }


def of_running(body: schemas.Generation, params: SamplingParams, prompts: int, plan: Plan) -> Share:
    """The answers' tokens in the engine's hands."""
    token = _RUNNING_TOKEN + (grammars.TOKEN_BYTES if params.structured_outputs else 0)
    choices = prompts * params.n
    pool = _slots(("tokens", token), body, choices, plan)._replace(most=token * plan.cache_tokens)
    return Share("n", pool, token * _length(body, params, plan), choices)


def of_listed_logprobs(body: schemas.Generation, choices: int, plan: Plan) -> Share:
    """The engine picks them from all of a position's logprobs."""
    pool = _slots("logprobs", body, choices, plan)
    return Share("logprob_token_ids", pool, _RANKED * plan.config.vocab_size, choices)


def of_blocks(text_bytes: int, blocks: int) -> int:
    """An answer that is kept to its end, where it is parsed, written out and stored."""
    return _KEPT_BYTE * text_bytes + _BLOCK * blocks


def of_grammar(body: schemas.Generation, grammar: Grammar, choices: int, plan: Plan) -> list[Share]:
    compiled, field = grammar.compiled, "structured_outputs"
    return [
        Share(field, Pool(grammar.source, 1), compiled.size, 1),
        Share(field, _slots("matchers", body, choices, plan), compiled.matcher_bytes, choices),
    ]


def of_copies(
    body: schemas.Generation, lengths: tuple[int, int], choices: int, plan: Plan
) -> Share:
    """Each choice that has begun has its prompt as a list."""
    (total, longest), running = lengths, min(choices, plan.max_num_seqs)
    size = _RUNNING_TOKEN * min(total * (body.n or 1), longest * running) // running
    return Share("prompt", _slots("prompts", body, choices, plan), size, running)


def of_prompts(params: SamplingParams, lengths: tuple[int, int], plan: Plan) -> dict[str, int]:
    """`lengths` are the tokens of all the prompts, and of the longest."""
    total, longest = lengths
    parts = {"prompt": _PROMPT_TOKEN * total}
    if top := _entries(params.prompt_logprobs, plan):
        # Only one prompt's are in transit, or being written, at a time.
        held = SCORE_BYTES * top * (total + 3 * longest)
        parts["prompt_logprobs"] = held + _ENCODED_LOGPROB * (top + longest)
    return parts


def of_prediction(
    body: schemas.Generation, tokens: int, choices: int, plan: Plan
) -> tuple[dict[str, int], Share]:
    """Each choice that has begun has a copy to search."""
    pool = _slots("predictions", body, choices, plan)
    share = Share("prediction", pool, _PREDICTED_TOKEN * tokens, choices)
    return {"prediction": _PROMPT_TOKEN * tokens}, share


def of_pooling(inputs: int, lengths: tuple[int, int], values: tuple[int, int], plan: Plan) -> int:
    """Both `lengths` and `values`, which the results have, are the sum and then the most."""
    running = min(lengths[0], lengths[1] * plan.max_num_seqs)
    size = (_PROMPT + _CHOICE) * inputs + _PROMPT_TOKEN * lengths[0] + _RUNNING_TOKEN * running
    return size + _POOLED_VALUE * values[0] + _WRITTEN_VALUE * values[1]


def of_echoes(texts: list[str]) -> int:
    """They are kept to the end, and written one at a time."""
    sizes = [len(each) * (1 if each.isascii() else 4) for each in texts]
    return sum(sizes) + _WRITTEN_BYTE * max(sizes, default=0)


def of_decoding(tokens: int, text_bytes: int) -> int:
    return 100 * tokens + 16 * text_bytes


def _slots(name: Hashable, body: schemas.Generation, choices: int, plan: Plan) -> Pool:
    """A preempted choice keeps its state, so requests that can preempt each other pool apart."""
    return Pool((name, body.priority, choices > 1), plan.max_num_seqs)


def _length(body: schemas.Generation, params: SamplingParams, plan: Plan) -> int:
    usual = params.max_tokens if body.max_tokens else min(params.max_tokens or 2**31, _USUAL_ANSWER)
    return min(usual or 1, plan.max_model_len)


def _entries(top: int | None, plan: Plan) -> int:
    """The room that a position's scores take, in logprobs."""
    vocab_size = plan.config.vocab_size
    return 0 if top is None else 2 + (vocab_size if top < 0 else min(top, vocab_size))


def _outside_strings(data: bytes | bytearray, signs: bytes) -> list[int]:
    codes = np.frombuffer(data.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    bare = codes[~np.logical_xor.accumulate(codes == ord('"'))]
    return [int(np.count_nonzero(bare == sign)) for sign in signs]
