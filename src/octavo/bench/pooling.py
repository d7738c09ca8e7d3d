"""The bodies that `bench serve` sends to pooling routes. Tokenizing is part of their work."""

from typing import Any

from octavo.frontend.tokenizer import Tokenizer

_CUT = {"truncate_prompt_tokens": -1}  # random tokens, once decoded, come back as more


def is_route(path: str) -> bool:
    return path.endswith(("/embeddings", "/pooling", "/classify", "/rerank"))


def inputs(
    prompts: list[list[int]], tokenizer: Tokenizer, batch: int, chat: bool
) -> list[dict[str, Any]]:
    frame = sum(map(len, tokenizer.frame(True)))
    texts = [_text(tokenizer, prompt, len(prompt) - frame) for prompt in prompts]
    if chat:
        return [_CUT | {"messages": [{"role": "user", "content": text}]} for text in texts]
    return [_CUT | {"input": texts[at : at + batch]} for at in range(0, len(texts), batch)]


def rankings(
    prompts: list[list[int]], tokenizer: Tokenizer, batch: int, paired: bool
) -> list[dict[str, Any]]:
    """If the model takes them `paired`, a query and a document share a prompt's length."""
    bodies = []
    for at in range(0, len(prompts), batch):
        own = prompts[at : at + batch]
        length = len(own[0]) // 2 if paired else len(own[0])
        query = _text(tokenizer, own[0][::-1], length)
        documents = [_text(tokenizer, each, len(each) - length * paired) for each in own]
        bodies.append(_CUT | {"query": query, "documents": documents})
    return bodies


def _text(tokenizer: Tokenizer, tokens: list[int], length: int) -> str:
    """Of about that many tokens when it is tokenized again."""
    again = tokenizer.encode(tokenizer.decode(tokens), add_special_tokens=False)
    return tokenizer.decode(again[: max(length, 1)])
