"""Text from tokens, one at a time. Streamed and whole results both come from here, so they are the same."""

from collections.abc import Sequence

from samebits.inputs.text import Tokenizer

_BROKEN = "\ufffd"
_MOST_WAITING = 3  # the bytes of an unfinished character, each of which may show as _BROKEN
_WINDOW_END = 16  # tokens kept at each end of a long window


class Detokenizer:
    """A token's text depends on what precedes it: a first space may be dropped, and a character may span tokens.

    So it decodes a window: one token whose text is out already, then those that wait for the rest of a character.
    Where no token ends on a whole character, the window loses its middle: its start decides whether a run of bytes is
    valid, and UTF-8 finds its place again within a character.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        skip_special_tokens: bool = True,
        stop: Sequence[str] = (),
        include_stop: bool = False,
    ) -> None:
        self.text = ""
        self.offsets: list[int] = []  # where in the text each token starts
        self._tokenizer, self._skip, self._stop, self._include_stop = tokenizer, skip_special_tokens, stop, include_stop
        self._closed = False
        self._window: list[int] = []
        self._given = 0  # characters of the window that are out
        self._waiting = 0  # characters of the window that are not
        self._stable = 0  # characters of the text that cannot start a stop string
        if any(self._decode([token]) for token in reversed(prompt)):
            self._start_after(prompt[-1], self._decode(prompt[-1:]))

    @property
    def stable_text(self) -> str:
        """The start of the text that no stop string can take back."""
        if self._closed or self._include_stop or not self._stop:
            return self.text
        while not any(stop.startswith(self.text[self._stable :]) for stop in self._stop):
            self._stable += 1
        return self.text[: self._stable]

    def push(self, token: int, may_stop: bool = True) -> str | None:
        """Add a token. If that completes a stop string, cut the text there and return the string."""
        self.offsets.append(len(self.text))
        alone = self._decode([token])
        if not alone and self._tokenizer.decode([token], False):  # a special token that is skipped
            return None
        self._window.append(token)
        decoded = self._decode(self._window)
        # Text that shrinks has had its bytes joined into a character, even if that is _BROKEN itself.
        if not decoded.endswith(_BROKEN) or len(decoded) < self._given + self._waiting:
            new, self._waiting = decoded[self._given :], 0
            self._start_after(token, alone)
        else:
            new = decoded[self._given : max(len(decoded.rstrip(_BROKEN)), len(decoded) - _MOST_WAITING)]
            self._waiting = len(decoded) - self._given - len(new)
            if not alone:  # an id that the tokenizer lacks
                self._window.pop()
            del self._window[_WINDOW_END:-_WINDOW_END]
            self._given = len(self._decode(self._window)) - self._waiting
        self.text += new
        return self._cut_at_stop(len(new)) if may_stop else None

    def whole(self, tokens: Sequence[int]) -> str:
        """The text of a finished output."""
        for token in tokens:
            self.push(token, may_stop=False)
        self.close()
        return self.text

    def close(self) -> None:
        """No more tokens will come, so an unfinished character stays broken."""
        if not self._closed:
            self.text += self._decode(self._window)[self._given :]
            self._closed = True

    def _start_after(self, token: int, alone: str) -> None:
        """A token that is not whole characters by itself could spoil the bytes after it, so a letter stands in."""
        if alone and _BROKEN not in alone:
            self._window, self._given = [token], len(alone)
        else:
            self._window = self._tokenizer.encode("a", add_special_tokens=False)
            self._given = len(self._decode(self._window))

    def _decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(tokens, self._skip)

    def _cut_at_stop(self, new: int) -> str | None:
        starts = ((self.text.find(stop, max(0, len(self.text) - new - len(stop) + 1)), stop) for stop in self._stop)
        found = [(start + len(stop), start, stop) for start, stop in starts if start >= 0]
        if not found:
            return None
        end, start, stop = min(found)  # the first to be complete, however the text fell into tokens
        self.text, self._closed = self.text[: end if self._include_stop else start], True
        return stop
