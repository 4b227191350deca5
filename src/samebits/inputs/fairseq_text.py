"""Text for fairseq models, which store no tokenizer: GPT-2's BPE or whole words, numbered by a dictionary."""

import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from samebits.errors import ResourceError, SamebitsError, first_line
from samebits.inputs.fairseq_dictionary import (
    BOS,
    EOS,
    GPT2_TOKENS,
    SPECIALS,
    UNK,
    Dictionary,
    may_be_standard,
    own_dictionary,
    training_dictionary_path,
)
from samebits.inputs.text import Tokenizer

GPT2, ROBERTA = "openai-community/gpt2", "FacebookAI/roberta-base"

logger = logging.getLogger(__name__)


def standard_dictionary() -> Dictionary:
    """RoBERTa's vocabulary is fairseq's standard dictionary, with tokens in place of their GPT-2 ids."""
    gpt2, roberta = _vocabulary(GPT2), _vocabulary(ROBERTA)
    tokens = sorted(roberta, key=roberta.__getitem__)[len(SPECIALS) :][:GPT2_TOKENS]
    symbols = (*SPECIALS, *(str(gpt2[token]) for token in tokens))
    return Dictionary(symbols, f"the standard GPT-2 dictionary, rebuilt from the vocabulary of {ROBERTA}")


def model_dictionary(folder: Path | None, config: Mapping[str, Any]) -> Dictionary | None:
    """The checkpoint's own, or else the standard one for a model of its size."""
    return own_dictionary(folder, config["vocab_size"]) or (standard_dictionary() if may_be_standard(config) else None)


class LineCodec:
    """Between lines of text and a dictionary's ids. What the dictionary lacks becomes <unk>."""

    def __init__(self, dictionary: Dictionary, rows: int = 0) -> None:
        self._size = len(dictionary)
        names = [*SPECIALS, *dictionary.entries]
        names += [f"<filler {row}>" for row in range(len(names), max(self._size, rows))]
        if dictionary.is_gpt2:
            spelling = {str(number): token for token, number in _vocabulary(GPT2).items()}
            names = [spelling.get(name, name) for name in names]
            names += sorted(set(spelling.values()).difference(names))  # a merge needs all its tokens
        vocabulary = {name: token for token, name in enumerate(names)}
        if dictionary.is_gpt2:
            lines = _download(GPT2, "merges.txt").read_text(encoding="utf-8").splitlines()[1:]
            merges = [(left, right) for left, right in map(str.split, lines)]
            self.backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges))
            self.backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
            self.backend.decoder = decoders.ByteLevel()
        else:
            self.backend = tokenizers.Tokenizer(models.WordLevel(vocabulary, SPECIALS[UNK]))
            self.backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()

    def encode(self, lines: Sequence[str]) -> list[list[int]]:
        """Each line is stripped, and ends with </s>."""
        encodings = self.backend.encode_batch_fast([line.strip() for line in lines])
        return [[*self.known(encoding.ids), EOS] for encoding in encodings]

    def decode(self, lines: Sequence[Sequence[int]]) -> list[str]:
        return self.backend.decode_batch([[token for token in line if token != EOS] for line in lines])

    def known(self, token_ids: list[int]) -> list[int]:
        return [token if token < self._size else UNK for token in token_ids]


class FairseqTokenizer(Tokenizer):
    """As in fairseq's data, </s> leads a text and stands for each line end."""

    def __init__(self, codec: LineCodec, add_bos: bool) -> None:
        from transformers import PreTrainedTokenizerFast

        end, backend = SPECIALS[EOS], codec.backend
        backend.normalizer = normalizers.Replace(tokenizers.Regex(r"(?:(?<![ \t\r])[ \t\r]+)?\n[ \t]*"), end)
        lead = [BOS, EOS] if add_bos else [EOS]
        backend.post_processor = processors.TemplateProcessing(
            single=[*(SPECIALS[token] for token in lead), "$A"],
            special_tokens=[(SPECIALS[token], token) for token in lead],
        )
        end_token = tokenizers.AddedToken(end, normalized=True, special=True)
        super().__init__(PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=end_token))
        self._codec = codec

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self._codec.known(super().encode(text, add_special_tokens))


def load_tokenizer(folder: Path | None, config: Mapping[str, Any]) -> Tokenizer | None:
    """None if the model's symbols are not known. It can still take token ids."""
    if folder is None or config.get("training_task") == "dummy_lm":
        return None
    try:
        if (dictionary := model_dictionary(folder, config)) is None:
            if config.get("training_data"):
                logger.warning(
                    "To give the model a tokenizer, copy %s to %s.", training_dictionary_path(config), folder
                )
            return None
        if not (folder / "dict.txt").exists():
            logger.warning("The checkpoint has no dict.txt, so text is read with %s.", dictionary.origin)
        return FairseqTokenizer(LineCodec(dictionary, config["vocab_size"]), bool(config.get("add_bos_token")))
    except SamebitsError as error:
        logger.warning("The model has no tokenizer: %s", error)
        return None


def _vocabulary(repository: str) -> dict[str, int]:
    return json.loads(_download(repository, "vocab.json").read_bytes())


def _download(repository: str, name: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, name))
    except Exception as error:  # the hub's client and its transport each have their own
        raise ResourceError(
            f"GPT-2 BPE text needs {name} of {repository}, which could not be downloaded: {first_line(error)}"
        ) from None
