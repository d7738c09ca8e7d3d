"""The text side of a model: its tokenizer, its sampling defaults and the checks on requests."""

from collections.abc import Callable
from typing import Any, cast

from octavo.checkpoint.source import Source
from octavo.frontend import tokenizer
from octavo.frontend.direct import TEMPLATES
from octavo.frontend.input_processor import InputProcessor
from octavo.frontend.pooling import PoolingProcessor
from octavo.grammars import Vocabulary
from octavo.spec.errors import OctavoError, RequestError
from octavo.spec.files import read_json
from octavo.spec.options import EngineOptions
from octavo.spec.plan import Plan
from octavo.spec.sampling import SamplingParams

_FILE = "generation_config.json"
_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "max_tokens")
_PENALTIES = ("presence_penalty", "frequency_penalty")


class Frontend:
    def __init__(self, options: EngineOptions, source: Source, plan: Plan) -> None:
        path = source.find(_FILE)
        generation = read_json(path) if path else {}
        self.defaults = _sampling_defaults(options, generation)
        # The operator's limit is a cap in a server. The model's own is only a default.
        overrides = options.override_generation_config or {}
        capped = "max_new_tokens" in overrides or "max_tokens" in overrides
        self.max_tokens: int | None = self.defaults.get("max_tokens") if capped else None
        self.tokenizer, pooler = None, plan.config.pooler
        config = source.config() | (options.hf_overrides or {})
        eos = [generation.get("eos_token_id"), config.get("eos_token_id")]
        if isinstance(text := config.get("text_config"), dict):
            eos.append(text.get("eos_token_id"))
        if not options.skip_tokenizer_init:
            source = source.of_tokenizer(options)
            files = source.find_all(tokenizer.FILES) + source.find_folder(TEMPLATES)
            trusting, lower = options.allow_control_tokens, bool(pooler and pooler.lower_case)
            self.tokenizer = tokenizer.Tokenizer(source.name, files, trusting, lower)
            eos.append(self.tokenizer.token_for("eos_token"))
        ids = [each for ids in eos for each in (ids if isinstance(ids, list) else [ids])]
        self.input_processor = InputProcessor(
            options, plan, self.tokenizer, [i for i in ids if type(i) is int]
        )
        self._pooling = pooler and PoolingProcessor(plan, pooler, self.input_processor)
        self.abilities = ["generate"]  # by the names of `LLM`'s methods
        if self._pooling:
            own = [task for task in ("embed", "classify") if task in self._pooling.pooler.tasks]
            self.abilities = [*own, *["score"] * bool(self._pooling.score_task), "encode"]

    def use_template(self, template: str, param: str) -> None:
        self.input_processor.tokenizer(param).use_template(template)
        if self._pooling:
            self._pooling.has_template = True

    def vocabulary(self) -> Vocabulary | None:
        """For grammars, if the model can have any."""
        return self.input_processor.vocabulary() if self.tokenizer and not self._pooling else None

    def check(self, ability: str) -> None:
        if ability not in self.abilities:
            raise RequestError(self.refusal(ability, f"{ability}()", "{}()".format))

    def check_command(self) -> None:
        """For those that only generate."""
        if self._pooling:
            raise OctavoError(
                "this command generates, and the model pools. Use `octavo serve` or `octavo "
                "run-batch`, and to time it, `octavo bench serve --backend openai-embeddings`."
            )

    def pooling(self, ability: str) -> PoolingProcessor:
        self.check(ability)
        return cast(PoolingProcessor, self._pooling)

    def refusal(self, ability: str, asked: str, spell: Callable[[str], str]) -> str:
        """`spell` gives the methods or routes of an ability."""
        refusal = (
            f"this model cannot serve {asked}. It serves {', '.join(map(spell, self.abilities))}."
        )
        if not self._pooling:
            return f"{refusal} To pool with it, pass --runner pooling."
        if ability == "score" and "classify" in self.abilities:
            return f"{refusal} A score needs a classifier of one label."
        return refusal


def _sampling_defaults(options: EngineOptions, generation: dict[str, Any]) -> dict[str, Any]:
    if options.generation_config == "vllm":
        generation = {}
    elif options.generation_config != "auto":
        generation = read_json(f"{options.generation_config}/{_FILE}")
    generation = generation | (options.override_generation_config or {})
    generation.setdefault("max_tokens", generation.get("max_new_tokens"))
    keys = _DEFAULTS + _PENALTIES
    defaults = {key: generation[key] for key in keys if generation.get(key) is not None}
    try:
        SamplingParams(**defaults)
    except RequestError as error:
        raise OctavoError(
            f"in the generation config, {error} Fix it, or pass --generation-config vllm."
        ) from None
    return defaults
