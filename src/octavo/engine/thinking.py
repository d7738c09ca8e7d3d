"""Ends a thought that has used up its budget."""

from octavo.spec.request import Request

_LEAD = 2  # tokens, such as line ends, that may come before a thought's opening


def forced_token(request: Request, tokens: list[int]) -> tuple[int, ...]:
    """The token that must follow these, or none. It keeps no state, so preemption loses nothing."""
    if not (budget := request.thinking_budget):
        return ()
    start = len(request.prompt)
    opened = _find(budget.opening, tokens[start : start + len(budget.opening) + _LEAD])
    if opened < 0:
        return ()
    start += opened + len(budget.opening)
    over = len(tokens) - start - budget.tokens
    if not 0 <= over < len(budget.closing):
        return ()
    thought = tokens[start : start + budget.tokens]
    if any(_find(end, thought) >= 0 for end in budget.ends):
        return ()
    return budget.closing[over : over + 1]


def _find(run: tuple[int, ...], tokens: list[int]) -> int:
    places = (at for at, token in enumerate(tokens) if token == run[0]) if run else [0]
    return next((at for at in places if tuple(tokens[at : at + len(run)]) == run), -1)
