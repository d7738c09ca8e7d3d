"""Reads the files in which sentence-transformers says what follows a model, old and new."""

import re
from dataclasses import replace
from typing import NoReturn

from octavo.checkpoint.source import Source
from octavo.models.pooling import Recipe, Stage
from octavo.spec.errors import OctavoError, shown
from octavo.spec.fields import Fields
from octavo.spec.pooling import CLASSIFY, EMBED, PoolingType, Verdict

MODULES = "modules.json"

_MOST_MODULES = 64
_FOLDER = re.compile(r"\w[\w-]{0,99}")
_STAGES = ("Dense", "LayerNorm", "Normalize")
_KINDS = ("Transformer", "Pooling", "LogitScore", "Dropout", *_STAGES)
_MODES = {"cls": PoolingType.CLS, "mean": PoolingType.MEAN, "lasttoken": PoolingType.LAST}
_OLD_MODES = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max"}
_OLD_NAMES = ("bert", "roberta", "xlm-roberta")  # in the name of the first module's settings
_TEXT_SETTINGS = {"max_length", "truncation", "padding", "pad_to_multiple_of", "logits_to_keep"}
_POOLED = ("sentence_embedding", "scores")  # what a stage may read and write


class Modules:
    def __init__(self, source: Source) -> None:
        self._source = source

    def recipe(self) -> Recipe:
        whole = self._fields("config_sentence_transformers.json")
        kind = whole.get("model_type", str, "SentenceTransformer")
        (first, folder), *rest = self._modules()
        if kind not in ("SentenceTransformer", "CrossEncoder"):
            whole.refuse(f"Octavo has no {shown(kind)}, only SentenceTransformer and CrossEncoder")
        if first != "Transformer" or folder:
            self._refuse("the first module must be a Transformer in the model's own folder")
        recipe = self._with_texts(Recipe(CLASSIFY if kind == "CrossEncoder" else EMBED), whole)
        kinds = [kind for kind, _ in rest]
        if recipe.task == CLASSIFY and kinds in ([], ["LogitScore"]):
            return replace(recipe, verdict=self._verdict(rest[0][1]) if rest else None)
        if kinds[:1] != ["Pooling"] or not set(kinds[1:]) <= set(_STAGES):
            order = ", ".join([first, *kinds])
            self._refuse(f"Octavo needs Pooling once, right after the Transformer, not {order}")
        stages = tuple(self._stage(*each) for each in rest[1:])
        return replace(recipe, type=self._type(rest[0][1], recipe.prompt), stages=stages)

    def _modules(self) -> list[tuple[str, str]]:
        """Each one's class and folder."""
        listed = self._source.settings(MODULES, list)
        if len(listed) > _MOST_MODULES or {type(each) for each in listed} != {dict}:
            self._refuse(f"it must list 1 to {_MOST_MODULES} objects")
        found: list[tuple[str, str]] = []
        for each in listed:
            fields = self._within(MODULES, each)
            path, folder = fields.get("type", str), fields.get("path", str, "")
            kind = path.rpartition(".")[2]
            if not path.startswith("sentence_transformers.") or kind not in _KINDS:
                self._refuse(f"Octavo lacks the module {shown(path)}. It has {', '.join(_KINDS)}")
            if (folder or found) and not _FOLDER.fullmatch(folder):
                self._refuse(f"the path {shown(folder)} is not the name of a sub-folder")
            found.append((kind, folder))
        return found[:1] + [each for each in found[1:] if each[0] != "Dropout"]

    def _with_texts(self, recipe: Recipe, whole: Fields) -> Recipe:
        files = (self._fields(f"sentence_{name}_config.json") for name in _OLD_NAMES)
        own = next((each for each in files if each.raw), Fields({}, ""))
        processing = own.section("processing_kwargs")
        text = processing.section("text")
        if others := sorted(text.raw.keys() - _TEXT_SETTINGS):
            own.refuse(f"Octavo lacks the tokenizer's setting {shown(others[0])}")
        prompt = whole.get("default_prompt_name", str, None)
        return replace(
            recipe,
            activation=whole.get("activation_fn", str, None),
            kept=whole.size("truncate_dim", None),
            length=text.size("max_length", own.size("max_seq_length", None, low=2), low=2),
            lower_case=own.get("do_lower_case", bool, False),
            prompt=whole.section("prompts").get(prompt, str, "") if prompt else "",
            templated="message" in own.get("modality_config", dict, {}),
            template_kwargs=processing.get("chat_template", dict, {}),
        )

    def _type(self, folder: str, prompt: str) -> PoolingType:
        fields = self._fields(f"{folder}/config.json", needed=True)
        keys = (key for key in fields.raw if key.startswith("pooling_mode_"))
        old = [key.removeprefix("pooling_mode_") for key in keys if fields.get(key, bool, False)]
        given = fields.raw.get("pooling_mode") or [_OLD_MODES.get(each, each) for each in old]
        modes = given if isinstance(given, list) else [given]
        mode = " and ".join(map(str, modes)).lower() or "mean"
        if mode not in _MODES:
            fields.refuse(
                f"Octavo lacks the pooling mode {shown(mode)}. It has {', '.join(_MODES)}"
            )
        if prompt and mode != "lasttoken" and not fields.get("include_prompt", bool, True):
            fields.refuse("include_prompt is false, and Octavo pools the prompt's tokens too")
        return _MODES[mode]

    def _stage(self, kind: str, folder: str) -> Stage:
        fields = self._fields(f"{folder}/config.json", needed=kind != "Normalize")
        for key in ("module_input_name", "module_output_name"):
            if (name := fields.get(key, str, _POOLED[0])) not in _POOLED:
                fields.refuse(f"{key} is {shown(name)}, and Octavo has {kind} only after pooling")
        return Stage(kind, folder, fields)

    def _verdict(self, folder: str) -> Verdict:
        fields = self._fields(f"{folder}/config.json", needed=True)
        yes, no = fields.size("true_token_id", low=0), fields.size("false_token_id", None, low=0)
        return Verdict((yes,)) if no is None else Verdict((no, yes), contrast=True)

    def _fields(self, file: str, needed: bool = False) -> Fields:
        raw = self._source.settings(file)
        if raw is None and needed:
            name = self._source.name
            raise OctavoError(f"{name} lacks {file}, which {MODULES} calls for. Download it again.")
        return self._within(file, raw or {})

    def _within(self, file: str, raw: dict) -> Fields:
        return Fields(raw, f"{file} of {self._source.name}", "Fix the file, or use another model.")

    def _refuse(self, problem: str) -> NoReturn:
        self._within(MODULES, {}).refuse(problem)
