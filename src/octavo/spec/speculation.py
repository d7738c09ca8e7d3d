"""Where drafts come from, and how many of their tokens were kept."""

from dataclasses import dataclass, field


@dataclass
class Acceptance:
    """Since the engine started."""

    drafts: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0
    per_position: list[int] = field(default_factory=list)  # accepted, by their place in a draft
