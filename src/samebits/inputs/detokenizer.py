"""Text from tokens, one at a time. Streamed and whole results both come from here, so they are the same."""

from collections.abc import Sequence

from samebits.inputs.text import Tokenizer

_CONTEXT = 6  # prompt tokens to decode along, since a token's text can depend on what precedes it
_BROKEN = "\ufffd"


class Detokenizer:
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
        # The window is tokens whose text is out already, then tokens that wait for the rest of a character.
        self._window = list(prompt[-_CONTEXT:])
        if self._decode().endswith(_BROKEN):  # a prompt that ends inside a character keeps its broken end
            self._window = []
        self._settled, self._given = len(self._window), len(self._decode())

    @property
    def stable_text(self) -> str:
        """The start of the text that no stop string can take back."""
        if self._closed or self._include_stop:
            return self.text
        held = (n for stop in self._stop for n in range(1, len(stop)) if self.text.endswith(stop[:n]))
        return self.text[: len(self.text) - max(held, default=0)]

    def push(self, token: int, may_stop: bool = True) -> str | None:
        """Add a token. If that completes a stop string, cut the text there and return the string."""
        self.offsets.append(len(self.text))
        self._window.append(token)
        decoded = self._decode()
        whole = decoded.rstrip(_BROKEN)
        new = whole[self._given :]
        self._given += len(new)
        if new and whole == decoded:
            self._window = self._window[self._settled :]
            self._settled, self._given = len(self._window), len(self._decode())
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
            self.text += self._decode()[self._given :]
            self._closed = True

    def _decode(self) -> str:
        return self._tokenizer.decode(self._window, self._skip)

    def _cut_at_stop(self, new: int) -> str | None:
        starts = ((self.text.find(stop, max(0, len(self.text) - new - len(stop) + 1)), stop) for stop in self._stop)
        found = [(start + len(stop), start, stop) for start, stop in starts if start >= 0]
        if not found:
            return None
        end, start, stop = min(found)  # the first to be complete, however the text fell into tokens
        self.text, self._closed = self.text[: end if self._include_stop else start], True
        return stop
