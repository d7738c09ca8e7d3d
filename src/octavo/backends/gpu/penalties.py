"""Counts sequences' tokens on the device, so that a penalty need not wait for the last of them."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from triton import cdiv

from octavo.backends.gpu.kernels import sampling
from octavo.backends.gpu.runtime import Runtime
from octavo.spec.batch import Penalties
from octavo.spec.weights import Tensor

_WIDTH = 2048


class TokenCounts:
    """A slot for each of the sequences that were penalized last. For each token it holds twice the
    count in the answer, plus one if the prompt has it."""

    def __init__(self, runtime: Runtime, slots: int, vocab: int) -> None:
        self._runtime = runtime
        self._counts = runtime.empty(slots, vocab, dtype=torch.int32).zero_()
        # The slot of an owner and how many tokens it has counted, the longest unused first.
        self._slots: OrderedDict[object, tuple[int, int]] = OrderedDict(
            (object(), (slot, 0)) for slot in range(slots)
        )

    def penalize(
        self,
        logits: Tensor,
        penalties: Sequence[Penalties | None],
        carried: Mapping[int, int],
        drawn: Tensor,
    ) -> None:
        """Takes no more rows than it has slots. `carried` gives, for some of them, the place in
        `drawn` of one more token."""
        runtime, vocab = self._runtime, logits.shape[1]
        rows = [(row, each) for row, each in enumerate(penalties) if each]
        for _, each in rows:  # so that none of them is evicted for another
            if each.owner in self._slots:
                self._slots.move_to_end(each.owner)
        fresh, prompts, answers, integers = [], [], list[int](), []
        for row, each in rows:
            slot, counted = self._slot(each, row in carried)
            if not counted:
                fresh.append(slot)
                prompts.append(np.array(each.tokens[: each.prompt_length], np.int64) + slot * vocab)
            answers += (slot * vocab + t for t in each.tokens[max(counted, each.prompt_length) :])
            integers.append((row, slot, carried.get(row, -1)))
        flat = self._counts.view(-1)
        if fresh:
            slots, places = runtime.upload([np.array(fresh, np.int64), np.concatenate(prompts)])
            self._counts.index_fill_(0, slots, 0)
            flat.index_fill_(0, places, 1)
        if answers:
            arrays = np.array(answers, np.int64), np.full(len(answers), 2, np.int32)
            flat.index_add_(0, *runtime.upload(arrays))
        numbers = np.array([each[:3] for _, each in rows], np.float32)
        runtime.launch(
            sampling.penalize,
            (len(rows), cdiv(vocab, _WIDTH)),
            *(
                logits,
                self._counts,
                *runtime.upload([np.array(integers, np.int32), numbers]),
                drawn,
            ),
            vocab=vocab,
            width=_WIDTH,
        )

    def _slot(self, penalties: Penalties, carried: bool) -> tuple[int, int]:
        owner, known = penalties.owner or object(), len(penalties.tokens)
        if owner in self._slots:
            slot, counted = self._slots[owner]
        else:
            (_, (slot, _)), counted = self._slots.popitem(last=False), 0
        self._slots[owner] = slot, known + carried
        return slot, counted if counted <= known else 0
