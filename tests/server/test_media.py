"""Images, audio and video are refused alike wherever they can be given."""

import re

import pytest

from octavo import OctavoError

PARTS = [
    ("image", {"type": "image_url", "image_url": {"url": "data:,"}}),
    ("image", {"type": "image", "text": "a caption"}),
    ("image", {"image_url": "data:,"}),
    ("audio", {"type": "input_audio", "input_audio": {"data": "", "format": "wav"}}),
    ("video", {"type": "video_url", "video_url": {"url": "data:,"}}),
]


@pytest.mark.parametrize(("kind", "part"), PARTS)
def test_a_part_that_is_not_text_gets_one_error_everywhere(tiny_server, smol, kind, part):
    messages = [{"role": "user", "content": [{"type": "text", "text": "What is it?"}, part]}]
    words = f"Octavo runs text alone. Leave out the {kind} in messages[0].content[1]."
    for route in ("/v1/chat/completions", "/tokenize"):
        status, answer = tiny_server.ask(route, {"messages": messages})
        assert (status, answer["error"]["param"]) == (400, "messages")
        assert answer["error"]["message"] == words
    with pytest.raises(OctavoError, match=re.escape(words)):
        smol.chat(messages)


def test_a_prompt_with_an_image_is_refused(smol):
    with pytest.raises(OctavoError, match=r"text alone\. Leave out multi_modal_data"):
        smol.generate({"prompt": "What is it?", "multi_modal_data": {"image": object()}})
