"""eval_lm's scores by word: BPE pieces joined, and statistics for each word."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

_CONTINUES = "@@"


class Word(NamedTuple):
    text: str
    logprob: float
    in_pieces: bool


def words_of(symbols: Sequence[str], logprobs: Sequence[float], remove_bpe: bool) -> list[Word]:
    """With `remove_bpe`, a symbol that ends in @@ joins the next. A word that the block cuts short still counts."""
    words, start = [], 0
    for end, symbol in enumerate(symbols, 1):
        if not (remove_bpe and symbol.endswith(_CONTINUES)) or end == len(symbols):
            text = "".join(piece.removesuffix(_CONTINUES) for piece in symbols[start : end - 1]) + symbol
            words.append(Word(text, math.fsum(logprobs[start:end]), end - start > 1))
            start = end
    return words


class WordStatistics:
    def __init__(self) -> None:
        self._own: defaultdict[str, list[float]] = defaultdict(list)
        self._next: defaultdict[str, list[float]] = defaultdict(list)
        self._in_pieces: dict[str, bool] = {}

    def add(self, block: Sequence[Word]) -> None:
        for place, word in enumerate(block):
            self._own[word.text].append(word.logprob)
            self._next[word.text] += [following.logprob for following in block[place + 1 : place + 2]]
            self._in_pieces.setdefault(word.text, word.in_pieces)

    def lines(self) -> Iterator[str]:
        """The commonest first: word, count, its logprobs' sum, whether in pieces, the next words' sum and count."""
        for word, own in sorted(self._own.items(), key=lambda item: -len(item[1])):
            following = self._next[word]
            columns = (word, len(own), math.fsum(own), self._in_pieces[word], math.fsum(following), len(following))
            yield "\t".join(map(str, columns))
