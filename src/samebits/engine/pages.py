"""Who holds each page of the KV cache, and which pages can serve another sequence's prefix."""

import bisect
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable

import numpy as np

TOKEN_BYTES = 4


class PagePool:
    """A page is held by some sequences, or idle (unheld but published), or free.

    A published page is listed under a key for all that precedes it, with the tokens that it holds so far. A holder may
    append to it, since readers look only at the tokens that they matched.
    """

    def __init__(self, pages: int, spare: int, copy: Callable[[int, int], None]) -> None:
        """At most `spare` pages beyond the most ever held are touched in order to keep idle ones."""
        self.size, self._spare, self._copy = pages, spare, copy
        self.reset()

    def reset(self) -> None:
        """Forget every holder and every prefix."""
        self.held = self.peak_held = 0
        self._holders: list[int] = []  # for each page touched so far
        self._free: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # the least recently used first
        self._published: dict[int, tuple[bytes, bytes]] = {}  # page: (key, tokens)
        self._listings: dict[bytes, list[tuple[bytes, int]]] = {}  # key: sorted (tokens, page)

    @property
    def available(self) -> int:
        return self.size - self.held

    @property
    def touched(self) -> int:
        return len(self._holders)

    def allocate(self) -> int:
        """Needs an available page."""
        if self._free:
            page = self._free.pop()
        elif self.touched < min(self.size, self.peak_held + self._spare) or not self._idle:
            page = self.touched
            self._holders.append(0)
        else:
            page = next(iter(self._idle))
            self._withdraw(page)
        self.hold(page)
        return page

    def hold(self, page: int) -> None:
        if self._holders[page] == 0:
            self._idle.pop(page, None)
            self.held += 1
            self.peak_held = max(self.peak_held, self.held)
        self._holders[page] += 1

    def release(self, page: int) -> None:
        self._holders[page] -= 1
        if self._holders[page] == 0:
            self.held -= 1
            if page in self._published:
                self._idle[page] = None
            else:
                self._free.append(page)

    def writable(self, page: int, offset: int) -> int | None:
        """Trade a held page for one with the same first `offset` tokens, after which the holder may write."""
        alone = self._holders[page] == 1
        if alone and (page not in self._published or len(self._published[page][1]) <= offset * TOKEN_BYTES):
            return page
        if not alone and not self.available:
            return None
        self.release(page)
        copy = self.allocate()
        if copy != page:
            self._copy(page, copy)
        return copy

    def publish(self, page: int, key: bytes, tokens: bytes) -> None:
        if self.find(key, tokens)[1] * TOKEN_BYTES < len(tokens):  # or else some page has them already
            self._withdraw(page)
            self._published[page] = (key, tokens)
            bisect.insort(self._listings.setdefault(key, []), (tokens, page))

    def find(self, key: bytes, tokens: bytes) -> tuple[int, int]:
        """The page under `key` that starts with the most of these tokens, and how many that is."""
        listing = self._listings.get(key, [])
        place = bisect.bisect_left(listing, (tokens,))
        matches = ((_common_tokens(tokens, held), page) for held, page in listing[max(0, place - 1) : place + 1])
        count, page = max(matches, default=(0, -1))
        return page, count

    def forget_prefixes(self) -> None:
        for page in list(self._published):
            self._withdraw(page)
        self._free += self._idle
        self._idle.clear()

    def check(self, holdings: Iterable[int]) -> None:
        """Assert the pool's invariants, given every page that every sequence holds."""
        counts = Counter(holdings)
        assert [counts[page] for page in range(self.touched)] == self._holders and len(counts) == self.held
        assert sorted([*counts, *self._idle, *self._free]) == list(range(self.touched)) and self.touched <= self.size
        assert self._idle.keys() <= self._published.keys() and not self._published.keys() & set(self._free)
        listed = {page: (key, tokens) for key, listing in self._listings.items() for tokens, page in listing}
        assert listed == self._published

    def _withdraw(self, page: int) -> None:
        if page in self._published:
            key, tokens = self._published.pop(page)
            listing = self._listings[key]
            del listing[bisect.bisect_left(listing, (tokens, page))]
            if not listing:
                del self._listings[key]


def _common_tokens(first: bytes, second: bytes) -> int:
    count = min(len(first), len(second)) // TOKEN_BYTES
    if first[: count * TOKEN_BYTES] == second[: count * TOKEN_BYTES]:
        return count
    return int(np.argmin(np.frombuffer(first, np.int32, count) == np.frombuffer(second, np.int32, count)))
