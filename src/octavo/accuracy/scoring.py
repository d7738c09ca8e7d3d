"""Runs a text under one cache format after another, and compares the logits with a baseline's."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import IO, NamedTuple

import numpy as np

from octavo.accuracy import damage, passage, texts, watching
from octavo.accuracy.statistics import key_statistics
from octavo.checkpoint.scales import with_scales
from octavo.distributed.launch import launch
from octavo.frontend.frontend import Frontend
from octavo.planning.inputs import Inputs, gather
from octavo.planning.planner import make_plan
from octavo.planning.pooling import refuse_pooling
from octavo.planning.prepare import prepare
from octavo.spec.batch import INSPECTED_TOKENS, Backend, Remote
from octavo.spec.cache import LEAST_SLOTS
from octavo.spec.errors import OctavoError
from octavo.spec.formats import KVFormat
from octavo.spec.options import EngineOptions
from octavo.spec.plan import Plan, format_bytes
from octavo.spec.profile import Profile

WINDOW = 1024

_WATCHED_TOKENS = 256  # for the error of each layer


class Scores(NamedTuple):
    """An item for each token that is predicted. NaN where the logits were not finite."""

    kl: np.ndarray  # from the baseline, in nats
    agrees: np.ndarray  # on the likeliest token
    logprob: np.ndarray  # of the text's own token
    right: np.ndarray  # whether that is the likeliest

    def split(self, at: int) -> tuple["Scores", "Scores"]:
        return Scores(*(each[:at] for each in self)), Scores(*(each[at:] for each in self))


class Subject:
    """A model and a text. Nothing is loaded yet."""

    def __init__(self, options: EngineOptions, text: str, most_tokens: int) -> None:
        self.source, self.inputs = gather(options)
        refuse_pooling(self.inputs.config, options.model)
        config = self.inputs.config
        # A step holds what can be inspected, and the cache one window, whatever serving would take.
        self._options = replace(
            options,
            kv_cache_profile=None,
            max_model_len=options.fixed_length or min(WINDOW, config.max_length),
            max_num_batched_tokens=INSPECTED_TOKENS,
            enable_chunked_prefill=True,
            kv_cache_memory_bytes=None,
            num_gpu_blocks_override=None,
            num_state_slots=LEAST_SLOTS,
            enforce_eager=options.enforce_eager or not self.inputs.device.is_host,
        )
        _, plan = prepare(self._options)
        self.dtype = plan.dtype
        self.unquantized = KVFormat.uniform(plan.dtype, config.layers)
        tokenizer = Frontend(options, self.source, plan).tokenizer
        self.windows = texts.read_windows(
            text, tokenizer, config.vocab_size, plan.max_model_len, most_tokens
        )
        self.positions = np.concatenate([np.arange(len(each) - 1) for each in self.windows])
        self.recalls = texts.recall_windows(self.windows, tokenizer, plan.max_model_len)
        self.short_recalls = texts.recall_windows(
            self.windows, tokenizer, min(_WATCHED_TOKENS, plan.max_model_len)
        )[:1]
        self.work = len(self.positions) + sum(len(each.tokens) - 1 for each in self.recalls)

    def plan(self, format: KVFormat, quantization: str | None) -> Plan:
        options = replace(self._options, kv_cache_profile="trial", quantization=quantization)
        config = replace(self.inputs.config, cache_profile=Profile("", (), None, format))
        plan = make_plan(*Inputs(options, config, self.inputs.device))
        return replace(plan, blocks=max(map(max, plan.sole_block_tables(plan.max_model_len))))

    @contextmanager
    def loaded(self, quantization: str | None) -> Iterator["Scorer"]:
        options = replace(self._options, quantization=quantization)
        scorer = Scorer(self, options)
        try:
            scorer.measure_keys()
            yield scorer
        finally:
            scorer.close()


class Scorer:
    """The subject, with its weights loaded."""

    def __init__(self, subject: Subject, options: EngineOptions) -> None:
        self._subject, self._options = subject, options
        self.plan = subject.plan(subject.unquantized, options.quantization)
        self._backend: Backend = launch(options, self.plan, subject.source)

    def measure_keys(self) -> None:
        """As start-up does, so that each format gives the bits that serving would."""
        config = self.plan.config
        tokens = passage.tokens(self._options, self._subject.source, config)
        heads = watching.watch_unquantized(self.plan, self._backend, tokens)
        self.plan = replace(self.plan, key_statistics=key_statistics(config, heads))

    def use(self, format: KVFormat) -> None:
        plan = self._subject.plan(format, self._options.quantization)
        plan = replace(plan, key_statistics=self.plan.key_statistics)
        self.plan = with_scales(self._options, plan, self._subject.source)
        self._backend.allocate(self.plan)

    def rows(self, advance: Callable[[int], None]) -> Iterator[tuple[np.ndarray, int]]:
        """Logits, with the token that comes next: at each position of the text, and then in the
        repeats."""
        for tokens, first in [
            *((each, 0) for each in self._subject.windows),
            *self._subject.recalls,
        ]:
            for batch in watching.batches(self.plan, tokens[:-1], first):
                logits, start = self._backend.inspect(batch).logits, batch.segments[0].start
                for row, wanted in zip(logits, batch.logits_requests, strict=False):
                    if (position := start + wanted.row) >= first:
                        yield row, tokens[position + 1]
                advance(len(batch.tokens))

    def watch(self, recall: bool = False) -> dict[int, damage.Attention]:
        """Each layer's attention on a short piece of the text, or in a short repeat."""
        tokens, first = max(self._subject.windows, key=len)[:_WATCHED_TOKENS], 0
        if recall:
            [(tokens, first)] = self._subject.short_recalls
        heads = watching.watch(self.plan, self._backend, tokens)
        return damage.attentions(self.plan.config, heads, len(tokens) - first)

    def close(self) -> None:
        if isinstance(self._backend, Remote):
            self._backend.close()
        del self._backend


class Baseline:
    """Every logprob of one run. They are gigabytes for a large vocabulary, so a file has them."""

    def __init__(self, file: IO[bytes], rows: Iterator[tuple[np.ndarray, int]]) -> None:
        self._file = file
        own = []
        for logits, token in rows:
            logprobs = _log_softmax(logits)
            if not np.isfinite(logprobs).all():
                raise OctavoError(
                    "the model's logits are not finite even with an unquantized cache. Pass "
                    "--dtype float32, or download the model again."
                )
            self._write(logprobs)
            own.append((logprobs[token], logprobs.argmax() == token))
        logprob, right = np.array(own, float).T
        self.scores = Scores(np.zeros(len(own)), np.ones(len(own), bool), logprob, right > 0)

    @np.errstate(all="ignore")
    def compare(self, rows: Iterator[tuple[np.ndarray, int]]) -> Scores:
        self._file.seek(0)
        found = []
        for logits, token in rows:
            true = np.frombuffer(self._file.read(4 * len(logits)), np.float32)
            logprobs = _log_softmax(logits)
            kl, likeliest = (np.exp(true) * (true - logprobs)).sum(), logprobs.argmax()
            found.append((kl, likeliest == true.argmax(), logprobs[token], likeliest == token))
        kl, agrees, own, right = np.array(found, float).T
        return Scores(np.where(np.isfinite(kl), kl.clip(0), np.nan), agrees > 0, own, right > 0)

    def _write(self, logprobs: np.ndarray) -> None:
        try:
            self._file.write(logprobs.data)
            self._file.flush()
        except OSError as error:
            raise OctavoError(
                f"cannot keep the baseline in {tempfile.gettempdir()}: {error.strerror}. It takes "
                f"{format_bytes(logprobs.nbytes)} a token. Lower --max-tokens, or set TMPDIR."
            ) from None


@np.errstate(all="ignore")
def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max()
    shifted -= np.log(np.exp(shifted).sum())
    return shifted
