import pytest
from hypothesis import given
from hypothesis import strategies as st

from octavo.frontend.stops import StopFilter, Stops
from octavo.frontend.tokenizer import Tokenizer


@given(
    st.lists(st.text("aé", max_size=4)),
    st.lists(st.text("aé", min_size=1, max_size=5), min_size=1),
    st.integers(0, 3),
)
def test_stops_cut_at_the_first_match_however_the_text_arrives(pieces, stops, unarmed):
    whole = expected = "".join(pieces)
    for end in range(len(whole), len("".join(pieces[:unarmed])), -1):
        if lengths := [len(stop) for stop in stops if whole[:end].endswith(stop)]:
            expected = whole[: end - max(lengths)]
    stream, text = StopFilter(Stops(stops)), ""
    for index, piece in enumerate(pieces):
        text += stream.push(piece, index >= unarmed) if stream.matched is None else ""
    assert text + stream.flush() == expected


@pytest.fixture(scope="module")
def byte_fallback(tmp_path_factory):
    """A tokenizer in the style of Llama 2 and Mistral."""
    import transformers

    folder = tmp_path_factory.mktemp("tokenizer")
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a"]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    transformers.LlamaTokenizer(vocab=vocab, merges=[("▁", "a")]).save_pretrained(folder)
    return Tokenizer("small", list(folder.iterdir()))


TEXTS = st.text(
    st.sampled_from("a \n,é😀語\ufffd'") | st.characters(codec="utf-8", min_codepoint=0x2600)
)


@given(TEXTS)
def test_the_bytes_of_tokens_join_to_the_text(gpt2, byte_fallback, text):
    for tokenizer, start in ((gpt2._offline.frontend.tokenizer, b""), (byte_fallback, b" ")):
        tokens = tokenizer.encode("a" + text, add_special_tokens=False)
        assert b"".join(map(tokenizer.token_bytes, tokens)) == start + b"a" + text.encode()


def test_a_token_beyond_the_tokenizer_has_no_bytes(byte_fallback):
    assert byte_fallback.token_bytes(5000) == b""
