"""How fairseq's eval_lm cuts a corpus into blocks, orders them, and gives each its context."""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from samebits.evaluation.data_bin import Corpus
from samebits.inputs.fairseq_dictionary import BOS, EOS

BREAK_MODES = ("none", "complete", "complete_doc", "eos")


class Block(NamedTuple):
    number: int
    tokens: np.ndarray  # what the model reads, and then the last target
    targets: int  # how many of the last tokens are scored
    context: int  # how many of the first are the context window's


def cut(sizes: np.ndarray, mode: str, length: int) -> np.ndarray:
    """int64 [blocks, 2]: where in the token stream each block starts and ends."""
    ends, total = sizes.cumsum(), int(sizes.sum())
    if mode == "none":
        starts = np.arange(0, total, length)
        return np.stack([starts, np.minimum(starts + length, total)], 1)
    if mode == "eos":
        return np.stack([ends - sizes, ends], 1)[sizes > 0]
    by_document, bounds = mode == "complete_doc", [[0, 0]]
    for size, end in zip(sizes.tolist(), ends.tolist(), strict=True):
        if by_document and size == 1:  # a blank line, which belongs to no block
            bounds.append([end, end])
        elif end - bounds[-1][0] > length:
            bounds.append([end - size, end])
        else:
            bounds[-1][1] = end
    return np.array([(start, end) for start, end in bounds if end > start], np.int64).reshape(-1, 2)


def shuffled_order(lengths: np.ndarray) -> np.ndarray:
    """The shortest first, with ties as fairseq's seed 1 breaks them. NumPy keeps this generator's stream fixed."""
    return np.lexsort([np.random.RandomState(1).permutation(len(lengths)), lengths])


def blocks_in_batches(lengths: Iterable[int], batches: int, batch_size: int | None, max_tokens: int) -> int:
    """How many of these blocks fairseq would put in its first batches."""
    taken = rows = widest = 0
    for length in lengths:
        if rows and (rows == batch_size or (rows + 1) * max(widest, length) > max_tokens):
            batches, rows, widest = batches - 1, 0, 0
            if not batches:
                break
        taken, rows, widest = taken + 1, rows + 1, max(widest, length)
    return taken


def assemble(
    corpus: Corpus, bounds: np.ndarray, order: Iterable[int], context_window: int, full: int, add_bos: bool
) -> Iterator[Block]:
    """A block is led by the token before it. Earlier inputs precede it, as far as `full` inputs in all allow."""
    line_starts = np.isin(bounds[:, 0], corpus.sizes.cumsum() - corpus.sizes)
    earlier = np.zeros(0, np.int64)
    for number in order:
        start, end = bounds[number].tolist()
        lead = [*itertools.repeat(BOS, add_bos), EOS if line_starts[number] else int(corpus.tokens[start - 1])]
        context = max(0, min(len(earlier), context_window, full - (end - start + add_bos)))
        tokens = np.concatenate([earlier[len(earlier) - context :], lead, corpus.tokens[start:end].astype(np.int64)])
        earlier = tokens[:-1]
        yield Block(number, tokens, end - start, context)
