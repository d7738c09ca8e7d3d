"""The text side of the served model: turns the fields of a body into checked requests."""

from collections.abc import Collection
from typing import Any

from octavo.frontend import Frontend
from octavo.server import schemas
from octavo.server.errors import ApiError
from octavo.server.options import ApiOptions
from octavo.spec.errors import RequestError, shown
from octavo.spec.plan import Plan
from octavo.spec.request import Thinking
from octavo.spec.sampling import SamplingParams, StructuredOutputsParams
from octavo.text.reply import Reply
from octavo.text.template import ChatPrompt
from octavo.text.windows import Reserve

_TOKENIZED = 2**20  # most tokens from /tokenize, unless the context is longer


class ServedModel:
    def __init__(self, root: str, plan: Plan, frontend: Frontend, options: ApiOptions) -> None:
        self.root = root
        self.names = options.served_model_name or [root]
        self.options = options
        self.max_length = plan.max_model_len
        self.vocab_size = plan.config.vocab_size
        self.frontend = frontend
        self.intake = frontend.intake

    def name_for(self, body: schemas.Body) -> str:
        if body.model and body.model not in self.names:
            served = ", ".join(map(repr, self.names))
            raise ApiError(404, f"there is no model {shown(body.model)}. Use {served}.", "model")
        return body.model or self.names[0]

    def render(
        self,
        messages: list[schemas.Message],
        body: schemas.Conversation,
        reserve: Reserve | None = None,
    ) -> ChatPrompt:
        if body.add_generation_prompt and body.continue_final_message:
            raise RequestError(
                "add_generation_prompt and continue_final_message cannot both be true.",
                "continue_final_message",
            )
        variables = body.chat_template_kwargs or {}
        if "chat_template" in variables:
            raise RequestError(
                "chat_template_kwargs cannot replace the template. Use --chat-template.",
                "chat_template_kwargs",
            )
        prompted = body.add_generation_prompt is not False and not body.continue_final_message
        return self.intake.tokenizer("messages").render_chat(
            [message.model_dump(exclude_none=True) for message in messages],
            variables,
            defaults=self.options.default_chat_template_kwargs,
            reserve=reserve,
            tools=[tool.model_dump(exclude_none=True) for tool in body.tools or ()] or None,
            add_generation_prompt=prompted,
            continue_final_message=body.continue_final_message,
        )

    def params(self, body: schemas.Generation, **settled: Any) -> SamplingParams:
        """The body's parameters over the model's defaults. `settled` wins over both."""
        given = {name: getattr(body, name) for name in schemas.Sampling.model_fields}
        given = given | {"structured_outputs": _structure(body)} | settled
        given = {name: value for name, value in given.items() if value is not None}
        defaults: dict[str, Any] = {"max_tokens": None, **self.frontend.defaults}
        return SamplingParams(**defaults | given)

    def accept(
        self,
        prompt: str | list[int],
        body: schemas.CompletionBody | schemas.ChatBody,
        params: SamplingParams,
        thinking: Thinking | None = None,
        markers: Collection[int] = (),
        reserve: Reserve | None = None,
    ) -> Reply:
        keep = body.truncate_prompt_tokens
        if keep == 0:
            raise RequestError("truncate_prompt_tokens cannot be 0.", "truncate_prompt_tokens")
        asked = params.max_tokens if body.max_tokens else None  # a default is cut to fit
        if keep == -1:
            keep = max(self.max_length - (asked or 1), 1)
        text, tokens = self.intake.tokenize(prompt, body.add_special_tokens, keep, reserve)
        if asked and len(tokens) < self.max_length < len(tokens) + asked:
            raise RequestError(
                f"the maximum context length is {self.max_length} tokens, but the prompt has "
                f"{len(tokens)} and max_tokens is {asked}, which makes {len(tokens) + asked}. "
                f"Ask for at most {self.max_length - len(tokens)}, or shorten the prompt.",
                "max_tokens",
            )
        request = self.intake.request(
            tokens, params, body.priority, body.cache_salt or "", thinking
        )
        return Reply(request, text, self.frontend.tokenizer, markers)

    def tokenize(
        self, body: schemas.TokenizeBody, reserve: Reserve | None = None
    ) -> dict[str, Any]:
        tokenizer = self.intake.tokenizer("/tokenize")
        if (body.prompt is None) == (body.messages is None):
            raise RequestError("give either prompt or messages.", "prompt")
        text = self.render(body.messages, body, reserve) if body.messages else body.prompt or ""
        special = not body.messages if body.add_special_tokens is None else body.add_special_tokens
        most = max(_TOKENIZED, self.max_length)
        tokens = tokenizer.encode_within(text, most, special, reserve)
        if tokens is None or len(tokens) > most:
            param = "messages" if body.messages else "prompt"
            raise RequestError(f"the text has over {most} tokens. Send it in parts.", param)
        pieces = tokenizer.hf.convert_ids_to_tokens(tokens) if body.return_token_strs else None
        return {
            "count": len(tokens),
            "max_model_len": self.max_length,
            "tokens": tokens,
            "token_strs": pieces,
        }

    def detokenize(self, body: schemas.DetokenizeBody) -> dict[str, Any]:
        for token in body.tokens:
            if not 0 <= token < self.vocab_size:
                raise RequestError(
                    f"tokens holds {shown(token)}, but ids run from 0 to {self.vocab_size - 1}.",
                    "tokens",
                )
        return {"prompt": self.intake.tokenizer("/detokenize").decode(body.tokens)}


def _structure(body: schemas.Generation) -> StructuredOutputsParams | None:
    form = body.response_format
    if form is None or form.type == "text":
        wanted = body.structured_outputs
        return StructuredOutputsParams(**wanted.model_dump(by_alias=True)) if wanted else None
    if body.structured_outputs:
        raise RequestError("give response_format or structured_outputs.", "response_format")
    if form.type == "json_object":
        return StructuredOutputsParams(json_object=True)
    if form.json_schema is None:
        raise RequestError("response_format needs the field json_schema.", "response_format")
    return StructuredOutputsParams(json=form.json_schema.json_schema)
