"""A small random model that reads text, and the command line in this process."""

import struct
from functools import cache

import numpy as np
from typer.testing import CliRunner

from samebits.cli import app
from tests import support

CONTEXT = 96
PROSE = (support.ROOT / "LICENSE").read_text()


@cache
def text_model(adds_bos=False):
    """The folder of a MoE whose tokenizer was fitted to the licence."""
    import tokenizers
    from transformers import PreTrainedTokenizerFast

    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator([PROSE], vocab_size=400, special_tokens=["<s>", "</s>"], show_progress=False)
    backend = tokenizers.Tokenizer.from_str(backend.to_str())
    if adds_bos:
        backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    name = next(name for name in support.TINY if name.startswith("granitemoe-"))
    folder = support.save(support.tiny_oracle(name, vocab_size=400, max_position_embeddings=CONTEXT, eos_token_id=1))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = (
        "<s>{% for m in messages %}[{{ m.role }}] {{ m.content }}\n{% endfor %}"
        "{% if add_generation_prompt %}[assistant]{% endif %}"
    )
    tokenizer.save_pretrained(folder)
    return folder


def samebits(*arguments):
    """Standard output. An error that the command would print is raised."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def write_split(folder, split, lines, code=8, dtype="<u2"):
    """As fairseq-preprocess writes it. Returns the index."""
    folder.mkdir(exist_ok=True)
    index, offset = b"MMIDIDX\0\0" + struct.pack("<QBQ", 1, code, len(lines)), 0
    index += b"".join(struct.pack("<i", len(line)) for line in lines)
    with (folder / f"{split}.bin").open("wb") as file:
        for line in lines:
            index += struct.pack("<q", offset)
            offset += file.write(np.array(line, dtype).tobytes())
    (folder / f"{split}.idx").write_bytes(index)
    return folder / f"{split}.idx"


def write_dictionary(folder, symbols, name="dict.txt"):
    folder.mkdir(exist_ok=True)
    (folder / name).write_text("".join(f"{symbol} 1\n" for symbol in symbols))
    return folder / name
