"""The text side of the served model: turns the fields of a body into checked requests."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from octavo.frontend.detokenizer import TextRules
from octavo.frontend.frontend import Frontend
from octavo.frontend.reasoning import Thought
from octavo.frontend.template import ChatPrompt
from octavo.server.common import costs, schemas
from octavo.server.core import limits
from octavo.server.core.adapters import ServedAdapters
from octavo.server.core.budget import Claim
from octavo.server.core.errors import ApiError
from octavo.server.core.job import Job
from octavo.server.core.options import ApiOptions
from octavo.spec.errors import RequestError, shown
from octavo.spec.plan import Plan
from octavo.spec.request import Request, Thinking, ThinkingBudget
from octavo.spec.sampling import SamplingParams, StructuredOutputsParams

_LISTED = 16  # adapters in an error


class ServedModel:
    def __init__(
        self,
        root: str,
        plan: Plan,
        frontend: Frontend,
        options: ApiOptions,
        adapters: ServedAdapters,
    ) -> None:
        self.root = root
        self.names = options.served_model_name or [root]
        self.adapters = adapters
        self.options = options
        self.plan = plan
        self.max_length = plan.max_model_len
        self.vocab_size = plan.config.vocab_size
        self.frontend = frontend
        self.input_processor = frontend.input_processor

    def name_for(self, body: schemas.Body) -> str:
        if body.model and body.model not in self.names and body.model not in self.adapters.named:
            served = ", ".join(map(repr, [*self.names, *list(self.adapters.named)[:_LISTED]]))
            raise ApiError(404, f"there is no model {shown(body.model)}. Use {served}.", "model")
        return body.model or self.names[0]

    def render(
        self, messages: list[schemas.Message], body: schemas.Templated, claim: Claim
    ) -> ChatPrompt:
        if body.add_generation_prompt and body.continue_final_message:
            raise RequestError(
                "add_generation_prompt and continue_final_message cannot both be true.",
                "continue_final_message",
            )
        variables = _variables(body)
        prompted = body.add_generation_prompt is not False and not body.continue_final_message
        return self.input_processor.tokenizer("messages").render_chat(
            [message.model_dump(exclude_none=True) for message in messages],
            variables,
            defaults=self.options.default_chat_template_kwargs,
            reserve=claim.reserver(costs.TEMPLATE),
            tools=[tool.model_dump(exclude_none=True) for tool in body.tools or ()] or None,
            add_generation_prompt=prompted,
            continue_final_message=body.continue_final_message,
        )

    def encode(self, text: str, add_special_tokens: bool, claim: Claim, param: str) -> list[int]:
        """The ids of a text that need not fit the context."""
        tokenizer, reserve = self.input_processor.tokenizer(param), claim.reserver(costs.TOKENIZER)
        most = max(limits.TOKENIZED, self.max_length)
        tokens = tokenizer.encode_within(text, most, add_special_tokens, reserve)
        if tokens is None or len(tokens) > most:
            raise RequestError(f"the text has over {most} tokens. Send it in parts.", param)
        claim.hold({costs.TOKENIZER: 0, "prompt": costs.ID_BYTES * len(tokens)})
        return tokens

    def params(self, body: schemas.Generation, **settled: Any) -> SamplingParams:
        """The body's parameters over the model's defaults. `settled` wins over both."""
        given = {name: getattr(body, name) for name in schemas.Sampling.model_fields}
        given = given | {"structured_outputs": _structure(body)} | settled
        given = {name: value for name, value in given.items() if value is not None}
        defaults: dict[str, Any] = {"max_tokens": None, **self.frontend.defaults}
        if cap := self.frontend.max_tokens:
            given["max_tokens"] = min(given.get("max_tokens", cap), cap)
        return SamplingParams(**defaults | given)

    def accept(
        self,
        prompts: Sequence[str | list[int]],
        body: schemas.Generation,
        params: SamplingParams,
        claim: Claim,
        markers: Collection[int] = (),
        thought: Thought | None = None,
        thinking: Thinking | None = None,
        budget: ThinkingBudget | None = None,
    ) -> tuple[Job, list[str | None]]:
        """The job, and the text of each prompt that came as text and is whole."""
        plan, count, choices = self.plan, len(prompts), len(prompts) * params.n
        running = costs.of_running(body, params, count, plan)
        claim.hold(costs.of_fields(body, params, count, plan), running)
        if listed := frozenset(body.logprob_token_ids or ()):
            if params.logprobs is None:
                raise RequestError("logprob_token_ids needs logprobs.", "logprob_token_ids")
            self.input_processor.check_ids("logprob_token_ids", listed)
            claim.hold({}, costs.of_listed_logprobs(body, choices, plan))
        if budget:  # the tokenizer may have tags that the model lacks
            self.input_processor.check_ids("thinking_token_budget", budget.closing)
        blank = self.input_processor.blank(
            params, thinking, claim.reserver("structured_outputs", patient=True)
        )
        blank = replace(blank, thinking_budget=budget, logprob_token_ids=listed)
        if blank.grammar:
            shares = costs.of_grammar(body, blank.grammar, choices, plan)
            claim.hold({"structured_outputs": 0}, *shares)
            blank = replace(blank, grammar=blank.grammar._replace(compiled=None))
        if body.prediction:
            reserve = claim.reserver(costs.TOKENIZER)
            expected = self.input_processor.prediction(body.prediction.text, reserve)
            claim.hold(*costs.of_prediction(body, len(expected), choices, plan))
            blank = replace(blank, prediction=expected)
        requests, texts, total, longest = [], [], 0, 0
        for prompt in prompts:
            text, request = self._request(prompt, blank, body, claim)
            total, longest = total + len(request.prompt), max(longest, len(request.prompt))
            _check_prompt_logprobs(body, params, total, self.vocab_size)
            copies = costs.of_copies(body, (total, longest), choices, plan)
            claim.hold(costs.of_prompts(params, (total, longest), plan), copies)
            requests.append(request)
            texts.append(text)
        rules = TextRules(blank.params, self.frontend.tokenizer, markers, thought)
        return Job(requests, rules, body.stream, claim), texts

    def _request(
        self, prompt: str | list[int], blank: Request, body: schemas.Generation, claim: Claim
    ) -> tuple[str | None, Request]:
        keep = body.truncate_prompt_tokens
        if keep == 0:
            raise RequestError("truncate_prompt_tokens cannot be 0.", "truncate_prompt_tokens")
        asked = blank.params.max_tokens if body.max_tokens else None  # a default is cut to fit
        if keep == -1 and (keep := self.max_length - (asked or 1)) < 1:
            raise RequestError(
                f"max_tokens leaves no room for a prompt in the context of {self.max_length} "
                "tokens. Lower it, or give truncate_prompt_tokens a number.",
                "max_tokens",
            )
        reserve = claim.reserver(costs.TOKENIZER)
        text, tokens = self.input_processor.tokenize(
            prompt, body.add_special_tokens, keep, reserve, body.truncation_side
        )
        return text, self.input_processor.request(
            blank, tokens, body.priority, body.cache_salt or ""
        )


def template_variables(given: dict[str, Any] | None) -> dict[str, Any]:
    if "chat_template" in (variables := dict(given or {})):
        problem = "cannot replace the template. Use --chat-template."
        raise RequestError(f"chat_template_kwargs {problem}", "chat_template_kwargs")
    return variables


def _variables(body: schemas.Templated) -> dict[str, Any]:
    """Templates that know no degrees of effort have a switch, under one of two names."""
    given, effort = template_variables(body.chat_template_kwargs), body.reasoning_effort
    if body.documents:
        given = {"documents": body.documents, **given}
    if effort is None:
        return given
    switches = dict.fromkeys(("enable_thinking", "thinking"), effort != "none")
    return {"reasoning_effort": effort, **({} if switches.keys() & given else switches), **given}


def _check_prompt_logprobs(
    body: schemas.Generation, params: SamplingParams, tokens: int, vocab_size: int
) -> None:
    """They are held once, but a completion repeats them in every choice."""
    if (top := params.prompt_logprobs) is None:
        return
    copies = 1 if isinstance(body, schemas.Conversation) else params.n
    if copies * tokens * (1 + (vocab_size if top < 0 else top)) > limits.PROMPT_LOGPROBS:
        raise RequestError(
            f"the answer would hold more than {limits.PROMPT_LOGPROBS} logprobs of prompts. "
            "Lower n or the logprobs, or split the request.",
            "logprobs" if body.prompt_logprobs is None else "prompt_logprobs",
        )


def _structure(body: schemas.Generation) -> StructuredOutputsParams | None:
    if (schema := body.answer_schema()) is None:
        wanted = body.structured_outputs
        return StructuredOutputsParams(**wanted.model_dump(by_alias=True)) if wanted else None
    if body.structured_outputs:
        raise RequestError("give response_format or structured_outputs.", "response_format")
    return StructuredOutputsParams(json=schema)
