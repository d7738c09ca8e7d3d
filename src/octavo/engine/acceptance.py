"""Figures on speculation, for the log and the benchmarks."""

from itertools import zip_longest
from typing import Any

from octavo.spec.speculation import Acceptance


def since(before: Acceptance, now: Acceptance) -> Acceptance:
    places = zip_longest(now.per_position, before.per_position, fillvalue=0)
    return Acceptance(
        now.drafts - before.drafts,
        now.draft_tokens - before.draft_tokens,
        now.accepted_tokens - before.accepted_tokens,
        [new - old for new, old in places],
    )


def figures(counts: Acceptance) -> dict[str, Any]:
    """Under the keys of vLLM's results. There are none without a draft."""
    if min(drafts := counts.drafts, counts.draft_tokens) <= 0:
        return {}
    return {
        "spec_decode_acceptance_rate": 100 * counts.accepted_tokens / counts.draft_tokens,
        "spec_decode_acceptance_length": 1 + counts.accepted_tokens / drafts,
        "spec_decode_num_drafts": drafts,
        "spec_decode_draft_tokens": counts.draft_tokens,
        "spec_decode_accepted_tokens": counts.accepted_tokens,
        "spec_decode_per_position_acceptance_rates": [n / drafts for n in counts.per_position],
    }


def describe(counts: Acceptance) -> str:
    if not (found := figures(counts)):
        return ""
    return (
        f"draft acceptance {found['spec_decode_acceptance_rate']:.1f}% of {counts.draft_tokens} "
        f"tokens, mean acceptance length {found['spec_decode_acceptance_length']:.2f}"
    )
