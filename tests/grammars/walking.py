"""Follows grammars without a model."""

import functools
import random

import tokenizers

from octavo import grammars
from octavo.sampling_params import StructuredOutputsParams

END = 256


def byte_tokenizer():
    """A token for each byte, and an end token."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    model = tokenizers.models.BPE({char: index for index, char in enumerate(alphabet)}, [])
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>"])
    return tokenizer


def allowed(mask):
    bits = f"{int.from_bytes(mask, 'little'):b}"[::-1]
    return [token for token, bit in enumerate(bits) if bit == "1"]


class Walker:
    def __init__(self, tokenizer, size=END + 1, end=END):
        self.tokenizer, self.end = tokenizer, end
        self.compiler = grammars.Compiler(grammars.Vocabulary(tokenizer.to_str(), size, [end]))
        self._closing = set(tokenizer.encode('"]},@.b').ids)

    def compile(self, **wanted):
        return self.compiler.compile(grammars.source_of(StructuredOutputsParams(**wanted)))

    def write(self, seed=0, **wanted):
        """A random text of the grammar."""
        matcher, draw, tokens = self.compile(**wanted).matcher(), random.Random(seed), []
        while (choices := allowed(matcher.mask())) != [self.end]:
            assert choices, matcher.error
            closing = sorted({self.end, *self._closing}.intersection(choices))
            token = draw.choice(closing if closing and draw.random() < 0.3 else choices)
            if token == self.end:
                break
            matcher.advance(token)
            tokens.append(token)
        return self.tokenizer.decode(tokens)

    def takes(self, text, **wanted):
        matcher = self.compile(**wanted).matcher()
        for token in (*self.tokenizer.encode(text).ids, self.end):
            if token not in allowed(matcher.mask()):
                return False
            matcher.advance(token)
        return True


@functools.cache
def bytewise():
    return Walker(byte_tokenizer())
