"""fairseq's data files and blocks. The expected blocks were worked out from its rules, not by this code."""

import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from samebits import SamebitsError
from samebits.evaluation import blocks
from samebits.evaluation.data_bin import Corpus, read_data_bin
from samebits.evaluation.word_scores import WordStatistics, words_of
from tests.evaluation.helpers import write_split

LINES = [[5, 4, 3, 2], [2], [8, 7, 2], [9, 2], [2], [2], [10, 11, 12, 13, 14, 15, 2], [6, 2]]
CORPUS = Corpus.join([LINES])


def assembled(mode, length, context=0, add_bos=False):
    bounds = blocks.cut(CORPUS.sizes, mode, length - context)
    parts = blocks.assemble(CORPUS, bounds, range(len(bounds)), context, length, add_bos)
    return [(part.tokens[: -part.targets].tolist(), part.tokens[-part.targets :].tolist()) for part in parts]


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("none", [[5, 4, 3, 2, 2], [8, 7, 2, 9, 2], [2, 2, 10, 11, 12], [13, 14, 15, 2, 6], [2]]),
        ("complete", [[5, 4, 3, 2, 2], [8, 7, 2, 9, 2], [2, 2], [10, 11, 12, 13, 14, 15, 2], [6, 2]]),
        ("complete_doc", [[5, 4, 3, 2], [8, 7, 2, 9, 2], [10, 11, 12, 13, 14, 15, 2], [6, 2]]),
        ("eos", LINES),
    ],
)
def test_break_modes(mode, expected):
    assert [targets for _, targets in assembled(mode, 5)] == expected


def test_a_block_is_led_by_the_token_before_it():
    assert [lead for lead, _ in assembled("none", 5)] == [[2], [2], [2], [12], [6]]
    assert [lead for lead, _ in assembled("none", 5, add_bos=True)] == [[0, 2], [0, 2], [0, 2], [0, 12], [0, 6]]


def test_the_context_window_holds_earlier_inputs_and_yields_to_a_long_line():
    assert assembled("none", 5, context=3)[:4] == [
        ([2], [5, 4]),
        ([2, 5, 4], [3, 2]),
        ([5, 4, 3, 2], [2, 8]),
        ([3, 2, 2, 8], [7, 2]),
    ]
    assert [lead for lead, _ in assembled("eos", 8, context=3)[-2:]] == [[2, 2], [13, 14, 15, 2]]


@given(st.lists(st.integers(1, 9), min_size=1), st.integers(1, 12), st.sampled_from(blocks.BREAK_MODES))
def test_blocks_cover_each_token_once(sizes, length, mode):
    ends = np.cumsum(sizes)
    left_out = {end - 1 for size, end in zip(sizes, ends, strict=True) if size == 1 and mode == "complete_doc"}
    bounds = blocks.cut(np.array(sizes), mode, length).tolist()
    assert [t for start, end in bounds for t in range(start, end)] == sorted(set(range(ends[-1])) - left_out)
    for start, end in bounds:
        assert end - start <= length or not ((start < ends) & (ends < end)).any()


def test_order_and_batches():
    # NumPy's legacy permutation(5) under seed 1 is [2, 1, 4, 0, 3].
    assert blocks.shuffled_order(np.array([7, 7, 7, 7, 3])).tolist() == [4, 3, 1, 0, 2]
    assert blocks.blocks_in_batches([3, 7, 7, 7, 7], 2, 2, 1000) == 4
    assert blocks.blocks_in_batches([3, 7, 7, 7, 7], 1, None, 21) == 3
    assert blocks.blocks_in_batches([3, 7, 7, 7, 7], 2, None, 5) == 2
    assert blocks.blocks_in_batches([3, 7], 9, 1, 1000) == 2


def test_word_pieces_and_statistics():
    words = words_of(["a", "b@@", "c", "a", "d@@"], [-1, -2, -4, -8, -16], remove_bpe=True)
    assert words == [("a", -1, False), ("bc", -6, True), ("a", -8, False), ("d@@", -16, False)]
    statistics = WordStatistics()
    statistics.add(words)
    assert list(statistics.lines())[:2] == ["a\t2\t-9.0\tFalse\t-22.0\t2", "bc\t1\t-6.0\tTrue\t-8.0\t1"]


@pytest.mark.parametrize(("code", "dtype"), [(8, "<u2"), (9, "<u4"), (4, "<i4"), (5, "<i8")])
def test_reads_each_type_of_id(tmp_path, code, dtype):
    assert list(read_data_bin(write_split(tmp_path, "test", LINES, code, dtype)).lines()) == LINES


def test_reads_the_legacy_format(tmp_path):
    table = [*range(len(LINES) + 1), 0, *CORPUS.sizes.cumsum(), *CORPUS.sizes]
    header = b"TNTIDX\0\0" + struct.pack("<5Q", 1, 4, 4, len(LINES), len(LINES))
    (tmp_path / "test.idx").write_bytes(header + np.array(table, "<i8").tobytes())
    (tmp_path / "test.bin").write_bytes((CORPUS.tokens + 1).astype("<i4").tobytes())
    assert list(read_data_bin(tmp_path / "test.idx").lines()) == LINES


def test_any_damage_to_an_index_is_an_error_that_names_it(tmp_path):
    index = write_split(tmp_path, "test", LINES)
    whole = index.read_bytes()
    for place in range(len(whole)):
        for damaged in (whole[:place], whole[:place] + bytes([whole[place] ^ 0x91]) + whole[place + 1 :]):
            index.write_bytes(damaged)
            with pytest.raises(SamebitsError, match=r"test\.idx"):
                read_data_bin(index)
    index.write_bytes(whole)
    (tmp_path / "test.bin").write_bytes(b"\0" * 6)
    with pytest.raises(SamebitsError, match=r"test\.bin has 6 bytes, and test\.idx describes 42"):
        read_data_bin(index)
