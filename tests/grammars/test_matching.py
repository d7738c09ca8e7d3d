import contextlib
import random
import re
import weakref
from concurrent.futures import ThreadPoolExecutor

import llguidance
import pytest
import tokenizers
from grammars.walking import END, Walker, allowed, byte_tokenizer, bytewise
from huggingface_hub import hf_hub_download
from llguidance import gbnf_to_lark
from support import SMOL

from octavo import OctavoError, grammars
from octavo.grammars import limits, matching
from octavo.sampling_params import StructuredOutputsParams

AMBIGUOUS = "start: e\ne: e e | /[a-z ]/"


@pytest.fixture(scope="module")
def wordwise():
    return Walker(tokenizers.Tokenizer.from_file(hf_hub_download(SMOL, "tokenizer.json")), 49152, 2)


def counted(monkeypatch, module, name):
    calls, original = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *a, **k: calls.append(a) or original(*a, **k))
    return calls


@pytest.mark.parametrize(
    "grammar",
    [
        '?start: "a::=é"',
        '!start: "a::=é"',
        '// root ::= "b"\nword: "a::=é"\n?start: word',
        '\ufeff\r\n?start: A\r\n\r\nA: "a::=é"\r\n',
        'root ::= "a::=é"',
        '# start: "b"\n\nroot::= start\nstart ::= "a::=" [\\u00e9]',
        '\ufeff# A comment\r\nmy-word ::= "\\u0061::=\\U000000E9"\r\n\r\nroot ::= my-word\r\n',
    ],
)
def test_lark_and_gbnf_are_told_apart_however_they_are_saved(grammar):
    assert bytewise().write(grammar=grammar) == "a::=é"


def test_gbnf_names_a_rule_that_is_missing():
    with pytest.raises(OctavoError, match="no rule 'r0'"):
        bytewise().compile(grammar='word ::= "a"\nroot ::= r0')


def test_a_schema_is_not_taken_for_a_grammar():
    with pytest.raises(OctavoError, match="as json"):
        bytewise().compile(grammar='{"type": "null"}')


@pytest.mark.parametrize("size", [END + 1, END + 2, END + 70])
def test_masks_follow_the_embedding_and_not_the_tokenizer(size):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["yes", "sir"])
    walker = Walker(tokenizer, size)
    assert walker.write(choice=["yes sir"]) == "yes sir"
    assert max(allowed(walker.compile(regex=".*").first_mask)) == min(size, END + 3) - 1


@pytest.mark.parametrize(
    "change",
    [
        lambda t: setattr(t, "normalizer", tokenizers.normalizers.NFC()),
        lambda t: setattr(t, "normalizer", tokenizers.normalizers.NFKD()),
        lambda t: setattr(t, "normalizer", tokenizers.normalizers.Lowercase()),
        lambda t: setattr(t, "normalizer", tokenizers.normalizers.Strip()),
        lambda t: setattr(t, "pre_tokenizer", tokenizers.pre_tokenizers.ByteLevel()),
        lambda t: t.enable_padding(length=64),
        lambda t: t.enable_truncation(2),
    ],
)
def test_forced_text_is_written_as_given_whatever_the_tokenizer_makes_of_it(change):
    tokenizer = byte_tokenizer()
    change(tokenizer)
    walker = Walker(tokenizer)
    for text in ("cafe\u0301 noir", " Ĳ é ", "the <end>", "long " * 120):
        assert walker.write(choice=[text]) == text


def test_forced_text_takes_its_usual_tokens(wordwise):
    text = "Unbelievably good answers"
    matcher = wordwise.compile(choice=[text]).matcher()
    for token in wordwise.tokenizer.encode(text).ids:
        assert (allowed(matcher.mask()), matcher.complete) == ([token], False)
        matcher.advance(token)
    assert (allowed(matcher.mask()), matcher.complete) == ([2], True)


def test_a_grammar_of_the_empty_text_is_complete_at_once():
    assert bytewise().compile(choice=[""]).matcher().complete
    assert not bytewise().compile(choice=["", "a"]).matcher().complete


def test_counted_repeats_of_unicode_classes_work(wordwise):
    regex = r"(\w{1,20} ?){1,30}"
    assert wordwise.takes("Internationalization " * 3 + "is één lang woord " * 6, regex=regex)
    assert not wordwise.takes("a " * 31, regex=regex)


@pytest.mark.parametrize(
    "wanted",
    [
        {"regex": "((a{1000}){1000}){1000}"},
        {"grammar": 'start: b{30000}\nb: a{30000}\na: "a" c\nc: "a"'},
        {"json": {"type": "string", "pattern": "^((a{1000}){1000}){1000}$"}},
    ],
)
def test_a_huge_forced_text_is_not_read_ahead(wanted):
    matcher = bytewise().compile(**wanted).matcher()
    for _ in range(5):
        matcher.advance(allowed(matcher.mask())[0])
    assert matcher.mask().strip(b"\0")


def test_a_lexer_that_is_spent_is_built_anew_for_all_its_choices(monkeypatch):
    monkeypatch.setattr(limits, "_LEXER_STATES", 1000)
    builds = counted(monkeypatch, llguidance, "LLMatcher")
    walker, pattern = Walker(byte_tokenizer()), "[ab]*a[ab]{14}"
    source = f"start: /{pattern}/"
    compiled = walker.compiler.compile(source)

    def follow(seed):
        matcher, text = compiled.matcher(), ""
        for letter in random.Random(seed).choices("ab", k=200):
            matcher.advance(walker.tokenizer.token_to_id(letter))
            text += letter
            assert (END in allowed(matcher.mask())) == bool(re.fullmatch(pattern, text))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(follow, range(8)))
    assert len(builds) > 2


def test_slow_grammars_give_the_same_masks_without_the_gil(monkeypatch):
    usual = bytewise().write(json={"type": "array", "minItems": 3})
    monkeypatch.setattr(matching, "_SLOW_SECONDS", -1)
    monkeypatch.setattr(matching, "_LEXER_SECONDS", 0)
    executors = counted(monkeypatch, llguidance, "LLExecutor")
    assert bytewise().write(json={"type": "array", "minItems": 3}) == usual
    assert executors


@pytest.mark.parametrize(
    ("limit", "value", "grammar", "words"),
    [
        ("MASK_SECONDS", -1, AMBIGUOUS, "too ambiguous"),
        ("_LEXER_STATES", 40, "start: /[a-z]{1,99}/", "too complex.*regex"),
    ],
)
def test_a_limit_that_is_met_later_is_named(monkeypatch, limit, value, grammar, words):
    monkeypatch.setattr(limits, limit, value)
    compiled = Walker(byte_tokenizer()).compile(grammar=grammar)
    matcher = compiled.matcher()
    while choices := allowed(matcher.mask()):
        matcher.advance(choices[0])
    assert re.search(words, matcher.error)
    assert not matcher.complete
    assert compiled.matcher().mask() == compiled.first_mask


def test_a_grammar_that_is_too_large_is_named_before_the_answer():
    doubling = "".join(f"T{index + 1}: T{index} T{index}\n" for index in range(24))
    with pytest.raises(OctavoError, match="too complex"):
        bytewise().compile(grammar=f'start: T24\nT0: "ab"\n{doubling}')


@pytest.mark.parametrize(
    ("body", "nests"),
    [('X+ "c"', True), ('("a"\n  | X){1,2}', True), ('("a" | "b")+ X "+"*', False)],
)
def test_repeats_may_not_nest_without_end(body, nests):
    rules = [f"T{index}: {body.replace('X', f'T{index + 1}')}" for index in range(300)]
    grammar = "\n".join(["start: T0", *rules, 'T300: "b"'])
    with pytest.raises(OctavoError, match="256 deep") if nests else contextlib.nullcontext():
        bytewise().compile(grammar=grammar)


def test_a_character_that_the_tokenizer_lacks_is_named(wordwise):
    with pytest.raises(OctavoError, match="tokenizer lacks"):
        wordwise.compile(choice=["\x04"])


def test_many_prompts_translate_and_compile_their_grammar_once(monkeypatch):
    rules = "".join(f'r{index} ::= "a" | "b" r{index + 1}\n' for index in range(999))
    wanted = StructuredOutputsParams(grammar=f'root ::= r0\n{rules}r999 ::= "c"')
    translations = counted(monkeypatch, gbnf_to_lark, "resolve")
    source, compiler = grammars.source_of(wanted), bytewise().compiler
    builds = counted(monkeypatch, matching.Compiled, "_renew")
    with ThreadPoolExecutor(4) as threads:
        each = list(threads.map(lambda _: compiler.compile(grammars.source_of(wanted)), range(700)))
    assert (len(translations), len(builds), set(each)) == (1, 1, {compiler.compile(source)})


def test_grammars_that_nobody_uses_are_kept_within_a_bound():
    compiler = Walker(byte_tokenizer()).compiler
    sources = [f'start: "{index}"' for index in range(100)]
    references = {source: weakref.ref(compiler.compile(source)) for source in sources}
    kept = [source for source, reference in references.items() if reference()]
    assert kept[-3:] == sources[-3:]
    assert sum(references[source]().size for source in kept) <= grammars.CACHE_BYTES


def test_a_json_object_of_zero_asks_for_nothing():
    with pytest.raises(OctavoError, match="exactly one"):
        StructuredOutputsParams(json_object=0)


def test_grammars_whose_regexes_cannot_expand_are_estimated_as_cheap():
    def estimate(**wanted):
        return grammars.compile_bytes(grammars.source_of(StructuredOutputsParams(**wanted)))

    schema = {"properties": {"day": {"type": "string", "format": "date"}}}
    calls = grammars.calls_grammar({"a/b": schema}, True)
    cheap = [estimate(json=schema), estimate(choice=["a/b", "{"]), estimate(grammar=calls)]
    costly = [estimate(regex="a{9}"), estimate(json={"pattern": "a"}), estimate(grammar=AMBIGUOUS)]
    costly.append(estimate(json={"x-guidance": {"whitespace_pattern": " {9}"}}))
    assert 5 * max(*cheap, estimate(regex=r"[ab]\w+")) < min(costly)
