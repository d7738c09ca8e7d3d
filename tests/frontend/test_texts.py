"""A pooling model's texts and pairs, against Transformers' truncation."""

import functools
import itertools

import pytest
import transformers
from frontend.families import PROSE

from octavo import PoolingParams
from octavo.checkpoint.source import Source
from octavo.frontend.texts import Texts
from octavo.frontend.tokenizer import FILES, Tokenizer
from octavo.frontend.windows import WINDOW

MINI = "sentence-transformers/all-MiniLM-L6-v2"  # whose tokenizer.json pads and cuts to 128
SLOW = pytest.mark.exhaustive
NAMES = [
    MINI,
    "FacebookAI/roberta-base",
    pytest.param("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", marks=SLOW),
    pytest.param("answerdotai/ModernBERT-base", marks=SLOW),
    pytest.param("dslim/bert-base-NER", marks=SLOW),  # which has only vocab.txt
]
ODD = [
    "Crème brûlée, Ko\u0308ln ΟΔΟΣ",
    "北京欢迎你。 👩‍👩‍👧 🎉",
    "",
    "  a\t[SEP] </s> <mask> b\r\n",
    "word " * 200,
]
LONG = (PROSE + " ") * (2 * WINDOW // len(PROSE))


@functools.cache
def both(name):
    files = Source(name).find_all(FILES)
    return Tokenizer(name, files), transformers.AutoTokenizer.from_pretrained(files[0].parent)


def texts_and_oracle(name, keep, side):
    tokenizer, oracle = both(name)
    oracle.truncation_side = side
    params = PoolingParams(truncate_prompt_tokens=keep, truncation_side=side)
    cut = {"truncation": bool(keep), "max_length": keep}
    return Texts(tokenizer, 2**20, params, None), functools.partial(oracle, **cut)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("keep", "side"), [(None, "right"), (9, "right"), (9, "left")])
def test_texts_get_the_ids_that_transformers_gives(name, keep, side):
    texts, oracle = texts_and_oracle(name, keep, side)
    given = [*ODD, LONG, *ODD * 16]
    assert [each.ids for each in texts.singles(given)] == oracle(given)["input_ids"]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("keep", "side"), [(None, "right"), (12, "right"), (13, "right"), (12, "left"), (13, "left")]
)
def test_pairs_are_cut_and_typed_as_transformers_does_it(name, keep, side):
    texts, oracle = texts_and_oracle(name, keep, side)
    words = [PROSE.split()[:count] for count in (1, 2, 4, 5, 6, 9, 10, 11, 14)]
    pairs = list(itertools.product([*map(" ".join, words), *ODD[:-1]], repeat=2))
    pairs += [(LONG, "a b"), ("a b", LONG)]
    wanted = oracle(pairs)
    for index, (ids, second) in enumerate(texts.pairs(pairs)):
        assert ids == wanted["input_ids"][index], pairs[index]
        types = wanted["token_type_ids"][index] if "token_type_ids" in wanted else []
        assert second == (types.index(1) if 1 in types else None)


def test_texts_may_be_lowered_but_not_their_special_tokens():
    name = "FacebookAI/roberta-base"
    tokenizer = Tokenizer(name, Source(name).find_all(FILES), lower=True)
    wanted = both(name)[1]("köln οδοσ</s>", add_special_tokens=False)["input_ids"]
    assert tokenizer.encode_short(["Köln ΟΔΟΣ</s>"]) == [wanted]
    assert tokenizer.hf("Köln ΟΔΟΣ</s>", add_special_tokens=False)["input_ids"] == wanted
