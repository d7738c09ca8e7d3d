"""Published models through `LLM`, against sentence-transformers. `-rP` shows the differences."""

import numpy as np
import pytest
from pooling.rig import slow
from support import SMOL, load

MINI = "sentence-transformers/all-MiniLM-L6-v2"
MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"
NER = "dslim/bert-base-NER"
OTHERS = [
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "intfloat/e5-small-v2",
    "sentence-transformers/all-distilroberta-v1",
    "ibm-granite/granite-embedding-small-english-r2",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
    "answerdotai/ModernBERT-base",
]
TEXTS = [
    "The capital of France is Paris.",
    "Crème brûlée à São Paulo, Ko\u0308ln und İstanbul",
    "北京是中国的首都，欢迎你。",  # noqa: RUF001
    "Party 🎉 with the 👩‍👩‍👧 in 🇫🇷",
    "  Spaces\taround, and two\r\nlines \n",
    "An octavo has eight leaves to the sheet, and a quarto has four. " * 50,
]
CUT = {"truncate_prompt_tokens": -1, "use_tqdm": False}


def assert_agree(what, found, wanted):
    assert np.shape(found) == np.shape(wanted)
    worst = np.abs(np.subtract(found, wanted)).max()
    print(f"{what}: {worst:.1e}")
    assert worst < 1e-4


def check_embedder(oracle, model):
    with load(model, dtype="float32") as llm:
        found = [each.outputs.embedding for each in llm.embed(TEXTS, **CUT)]
        alone = [llm.embed(each)[0].outputs.embedding for each in TEXTS[:-1]]
        scores = [each.outputs.score for each in llm.score(TEXTS[0], TEXTS[:-1])]
    assert alone == found[:-1]
    wanted = oracle.encode(TEXTS, batch_size=1)
    assert_agree(model, found, wanted)
    assert_agree("cosines", scores, oracle.similarity(wanted[0], wanted[:-1])[0].numpy())


def embedder(name):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(name, device="cpu", model_kwargs={"dtype": "float32"})


@pytest.mark.parametrize("name", [MINI, *map(slow, OTHERS)])
def test_an_encoder_embeds(name):
    check_embedder(embedder(name), name)


@pytest.mark.exhaustive
def test_a_decoder_embeds(tmp_path):
    """Saved as embedders such as Qwen3's are. Its texts go through the chat template."""
    from sentence_transformers.sentence_transformer.modules import Normalize

    oracle = embedder(SMOL).append(Normalize())
    oracle.save(str(tmp_path), create_model_card=False)
    check_embedder(oracle, tmp_path)


@pytest.mark.exhaustive
def test_a_cross_encoder():
    from sentence_transformers import CrossEncoder

    oracle, query = CrossEncoder(MARCO, device="cpu"), "Où est la capitale? 首都 🎉"
    with load(MARCO, dtype="float32") as llm:
        scores = [each.outputs.score for each in llm.score(query, TEXTS, **CUT)]
        classes = [each.outputs.probs for each in llm.classify(TEXTS, **CUT)]
    assert_agree(MARCO, scores, oracle.predict([(query, each) for each in TEXTS], batch_size=1))
    inputs = (oracle.tokenizer(each, truncation=True, return_tensors="pt") for each in TEXTS)
    assert_agree("alone", classes, [oracle.model(**each).logits[0].tolist() for each in inputs])


@pytest.mark.exhaustive
def test_a_classifier_of_tokens():
    """sentence-transformers has none, so the oracle is Transformers."""
    import transformers

    oracle = transformers.AutoModelForTokenClassification.from_pretrained(NER)
    tokenizer = transformers.AutoTokenizer.from_pretrained(NER)
    inputs = (tokenizer(each, truncation=True, return_tensors="pt") for each in TEXTS)
    wanted = [oracle(**each).logits[0].softmax(-1).tolist() for each in inputs]
    with load(NER, dtype="float32") as llm:
        found = [each.outputs.data for each in llm.encode(TEXTS, **CUT)]
    assert_agree(NER, np.concatenate(found), np.concatenate(wanted))
