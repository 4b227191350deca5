"""Single tokens as bytes and as text."""

import codecs
import functools
import re
from collections.abc import Sequence

from samebits.inputs.text import Tokenizer

# Byte-level BPE spells a visible byte as itself, and the others as the characters from U+0100 on.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_HIDDEN = sorted({*range(256)} - {*_VISIBLE})
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {chr(256 + place): byte for place, byte in enumerate(_HIDDEN)}


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self._tokenizer = tokenizer
        self._lead = tokenizer.encode("a", add_special_tokens=False) if tokenizer else []
        self.token_bytes, self.token_text = functools.cache(self._bytes), functools.cache(self._text)

    def offsets(self, token_ids: Sequence[int], text: str) -> list[int]:
        """Where each token starts in the text that it was made from. Added special tokens take no room there."""
        decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        starts, pieces, length = [], [], 0
        for token in token_ids:
            starts.append(length)
            pieces.append(decode(self.token_bytes(token)))
            length += len(pieces[-1])
        added = max(0, "".join(pieces).find(text))
        return [min(max(0, start - added), len(text)) for start in starts]

    def _bytes(self, token: int) -> bytes:
        if self._tokenizer is None:
            return b""
        decode = self._tokenizer.decode
        text = decode([*self._lead, token])[len(decode(self._lead)) :]  # alone, it might lose its leading space
        if "\ufffd" in text:  # a part of a character
            piece = self._tokenizer.inner.convert_ids_to_tokens(token) or ""
            if re.fullmatch("<0x[0-9A-F]{2}>", piece):
                return bytes.fromhex(piece[3:5])
            if all(character in _BYTE_OF for character in piece):
                return bytes(_BYTE_OF[character] for character in piece)
        return text.encode()

    def _text(self, token: int) -> str:
        if not (data := self.token_bytes(token)):
            return id_text(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)  # as OpenAI spells it


def id_text(token: int) -> str:
    return f"token_id:{token}"
