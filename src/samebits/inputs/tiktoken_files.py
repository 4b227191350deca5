"""The .tiktoken files of StableLM 2 and the first Qwen, whose own tokenizers are code in their checkpoints."""

import base64
from pathlib import Path
from typing import NamedTuple

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from samebits.errors import CheckpointError

END_OF_TEXT = "<|endoftext|>"
PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_CODE_TOKENS = (
    "fim_prefix fim_middle fim_suffix fim_pad gh_stars filename issue_start issue_comment issue_closed jupyter_start "
    "jupyter_text jupyter_code jupyter_output empty_output commit_before commit_msg commit_after reponame"
)


class _Specials(NamedTuple):
    gap: int  # unused ids between the last rank and the end of text
    tokens: tuple[str, ...]  # after the end of text


FILES = {
    "qwen.tiktoken": _Specials(0, ("<|im_start|>", "<|im_end|>", *(f"<|extra_{n}|>" for n in range(205)))),
    "arcade100k.tiktoken": _Specials(
        1,
        (
            *(f"<{name}>" for name in _CODE_TOKENS.split()),
            *(f"<|{name}|>" for name in ("endofprompt", "im_start", "im_end", "pause")),
            *(f"<|reg{n}|>" for n in range(8)),
            "<|extra0|>",
        ),
    ),
}

# A byte-level BPE spells each byte as one printable character.
_HIDDEN_BYTES = (*range(33), *range(127, 161), 173)
_SPELLING = {byte: 256 + place for place, byte in enumerate(_HIDDEN_BYTES)}


def read_tiktoken(path: Path) -> tokenizers.Tokenizer:
    """A tokenizer that gives tiktoken's ids. The file's name is one of FILES."""
    try:
        lines = (line.split() for line in path.read_bytes().splitlines() if line.strip())
        ranks = {base64.b64decode(token).decode("latin-1").translate(_SPELLING): int(rank) for token, rank in lines}
    except ValueError:
        raise CheckpointError(f"{path} is damaged: each line must have a token in base64 and its rank") from None
    if sorted(ranks.values()) != list(range(len(ranks))) or not ranks.keys() >= {*pre_tokenizers.ByteLevel.alphabet()}:
        raise CheckpointError(f"{path} is damaged: it must rank every byte, and use each rank once")
    # tiktoken joins any two neighbours that make a token, the lowest rank first.
    cuts = ((token[:cut], token[cut:]) for token in sorted(ranks, key=ranks.__getitem__) for cut in range(len(token)))
    merges = [(left, right) for left, right in cuts if left in ranks and right in ranks]

    gap, others = FILES[path.name]
    specials = [END_OF_TEXT, *others]
    vocabulary = ranks | {token: len(ranks) + gap + place for place, token in enumerate(specials)}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, ignore_merges=True))
    backend.normalizer = normalizers.NFC()
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(tokenizers.Regex(PATTERN), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(specials)
    return backend
