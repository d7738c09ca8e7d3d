"""Rendering with no tokenizer of Transformers' gives the text that one would."""

import pytest

from octavo.frontend import pretrained

SHOW = "{{ messages }} {{ tools }} {{ x }} {{ add_generation_prompt }}"
LOOP = "{% for m in messages %}<{{ m.content }}>{% endfor %}"


@pytest.mark.parametrize(
    ("source", "fields", "variables"),
    [
        (SHOW, {"name": None, "deep": {"kept": None}}, {}),
        (SHOW, {"reasoning": "a"}, {"x": 1, "tools": [{"type": "function"}]}),
        (SHOW, {}, {"add_generation_prompt": True}),
        (LOOP, {}, {"continue_final_message": True}),
    ],
)
def test_a_template_sees_the_same_values(both, source, fields, variables):
    chat = [{"role": "user", "content": "Köln <b> "} | fields]
    wanted = both[1].apply_chat_template(chat, chat_template=source, tokenize=False, **variables)
    assert pretrained.render(source, chat, variables) == wanted


def test_a_message_cannot_be_both_continued_and_answered():
    both = {"continue_final_message": True, "add_generation_prompt": True}
    with pytest.raises(ValueError, match="not both"):
        pretrained.render(LOOP, [{"role": "user", "content": "a"}], both)
