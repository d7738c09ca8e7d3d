"""`/tokenize`, `/detokenize` and `/tokenizer_info`"""

from array import array

from octavo.server.common import costs
from octavo.server.common.answer import Context, Json
from octavo.server.common.model import ServedModel
from octavo.server.core import limits
from octavo.server.core.encoding import Later
from octavo.server.openai.schemas import DetokenizeBody, TokenizeBody
from octavo.spec.errors import RequestError, shown


def tokenize(context: Context, body: TokenizeBody) -> Json:
    model, claim = context.model, context.claim
    tokenizer = model.input_processor.tokenizer("/tokenize")
    if (body.prompt is None) == (body.messages is None):
        raise RequestError("give either prompt or messages.", "prompt")
    text = model.render(body.messages, body, claim) if body.messages else body.prompt or ""
    special = not body.messages if body.add_special_tokens is None else body.add_special_tokens
    tokens = model.encode(text, special, claim, "messages" if body.messages else "prompt")
    pieces = map(tokenizer.piece, tokens)
    return {
        "count": len(tokens),
        "max_model_len": model.max_length,
        "tokens": array("i", tokens),
        "token_strs": Later(pieces, batch=256) if body.return_token_strs else None,
    }


def detokenize(context: Context, body: DetokenizeBody) -> Json:
    model = context.model
    tokenizer = model.input_processor.tokenizer("/detokenize")
    if len(body.tokens) > (most := max(limits.TOKENIZED, model.max_length)):
        raise RequestError(f"there are over {most} tokens. Send them in parts.", "tokens")
    size = 0
    for token in body.tokens:
        if not 0 <= token < model.vocab_size:
            raise RequestError(
                f"tokens holds {shown(token)}, but ids run from 0 to {model.vocab_size - 1}.",
                "tokens",
            )
        size += len(tokenizer.token_bytes(token))
    context.claim.hold({"tokens": costs.of_decoding(len(body.tokens), size)})
    return {"prompt": tokenizer.decode(body.tokens)}


def tokenizer_info(model: ServedModel) -> Json:
    return model.input_processor.tokenizer("/tokenizer_info").info()
