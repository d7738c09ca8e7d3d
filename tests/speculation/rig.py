"""Drafts that a test chooses, on an engine to which rows cost nothing."""

import random

from octavo.speculation.draft import Guess


class Free:
    """In the place of `Costs`, so that the clock has no say in what is drafted."""

    load = 1000

    def of_row(self, sequences):
        return -1.0

    def of_second(self, sequences):
        return 0.0

    def learn(self, *step):
        pass


class Oracle:
    """Knows each answer, and tells each of its tokens with some chance."""

    def __init__(self, answer, right, vocab, seed=0):
        self._answer, self._right, self._vocab = answer, right, vocab
        self._random = random.Random(seed)

    def propose(self, drafts):
        for draft in drafts:
            rest = self._answer(draft.sequence)[draft.sequence.generated :]
            told = (token if self._tells() else (token + 1) % self._vocab for token in rest)
            draft.clear()
            draft.extend(Guess(token, "told", 0.5) for token in told)

    def _tells(self):
        return self._random.random() < self._right

    def finish(self, sequence):
        pass

    def forget(self):
        pass


def unthrottle(engine):
    engine.speculator.costs, engine.speculator.active = Free(), lambda scheduler: True
    return engine


def tell(engine, answer, right, seed=0):
    oracle = Oracle(answer, right, engine.plan.config.vocab_size, seed)
    unthrottle(engine).speculator.drafters[1:] = [oracle]


def engine_of(llm):
    return llm._offline.engine


def bits(outputs):
    return [
        (each.text, each.token_ids, each.logprobs, each.finish_reason, each.stop_reason)
        for output in outputs
        for each in output.outputs
    ]
