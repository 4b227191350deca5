"""`samebits convert`: the same model, in a folder that needs nothing else."""

import json
import shutil
import tracemalloc

import numpy as np
import pytest
from safetensors.numpy import load_file
from typer.testing import CliRunner

from samebits.checkpoints import open_checkpoint, writing
from samebits.cli import app
from samebits.errors import CheckpointError, RequestError
from samebits.models.conversion import convert
from tests.fairseq import layouts
from tests.fairseq.oracle import Oracle, tiny_options
from tests.support import DENSE, TINY, as_prompts, digests, greedy, load, run_python, tiny_folder


@pytest.fixture(scope="module")
def oracle():
    return Oracle(tiny_options()).half()


@pytest.fixture(scope="module")
def shards(oracle, tmp_path_factory):
    path = layouts.write_flat(tmp_path_factory.mktemp("flat"), oracle, 4)
    (path.parent / "dict.txt").write_text("".join(f"word{index} 1\n" for index in range(199)))
    return path


def test_the_command_writes_what_the_safetensors_library_reads(oracle, shards, tmp_path):
    result = CliRunner().invoke(app, ["convert", str(shards), str(tmp_path), "--shard-gb", "0.00002"])
    assert result.exit_code == 0 and str(tmp_path) in result.stdout
    places = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    written, expected = {file: load_file(tmp_path / file) for file in places.values()}, oracle.weights()
    assert len(written) > 2
    assert expected.keys() - places.keys() == {
        "decoder.version",
        "decoder.embed_positions._float_tensor",
        "decoder.output_projection.weight",
    }
    for name, file in places.items():
        np.testing.assert_array_equal(written[file][name], expected[name].numpy(), strict=True)

    converted, original = open_checkpoint(tmp_path), open_checkpoint(shards)
    assert original.config["dtype"] == "float16"
    assert original.config.items() <= converted.config.items()
    assert converted.facts["training"] == original.facts["training"] and "format 1" in converted.facts["layout"]
    assert (tmp_path / "dict.txt").read_text() == (shards.parent / "dict.txt").read_text()
    assert load(tmp_path).fingerprint == load(shards).fingerprint


@pytest.mark.parametrize("name", TINY)
def test_every_family_keeps_its_fingerprint(name, tmp_path):
    folder = tiny_folder(name, "bfloat16")
    convert(open_checkpoint(folder), tmp_path)
    assert load(tmp_path).fingerprint == load(folder).fingerprint


def test_another_type(shards, tmp_path):
    convert(open_checkpoint(shards), tmp_path, "bfloat16")
    assert load(tmp_path).fingerprint == load(shards, dtype="bfloat16").fingerprint != load(shards).fingerprint


@pytest.mark.slow
def test_neither_converting_nor_loading_needs_torch(shards, tmp_path):
    script = f"""
import sys
sys.modules["torch"] = None
from pathlib import Path
from samebits import LLM, SamplingParams
from samebits.checkpoints import open_checkpoint
from samebits.models.conversion import convert
convert(open_checkpoint({str(shards)!r}), Path({str(tmp_path)!r}))
llm = LLM({str(tmp_path)!r}, device="cpu")
print(llm.generate({{"prompt_token_ids": [2, 9]}}, SamplingParams(temperature=0, max_tokens=5))[0].outputs[0].digest)
"""
    result = run_python("-c", script)
    assert result.stdout.split() == digests(load(shards, device="cpu"), as_prompts([2, 9]), greedy(5)), result.stderr


@pytest.mark.slow
def test_a_hub_model_keeps_its_tokenizer_and_chat_template(tmp_path):
    convert(open_checkpoint(DENSE), tmp_path)
    converted, original, messages = load(tmp_path), load(DENSE), [{"role": "user", "content": "Name a bird."}]
    assert converted.fingerprint == original.fingerprint
    assert converted.chat(messages, greedy(6), use_tqdm=False) == original.chat(messages, greedy(6), use_tqdm=False)


def test_a_tensor_across_shards_is_never_held_whole(tmp_path, monkeypatch):
    oracle = Oracle(tiny_options(vocab_size=60000, decoder_layers=2))  # an embedding of 5.8 MB
    checkpoint = open_checkpoint(layouts.write_flat(tmp_path / "flat", oracle, 4))
    monkeypatch.setattr(writing, "_PIECE_BYTES", 1 << 16)
    tracemalloc.start()
    convert(checkpoint, tmp_path / "out")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20


def test_nothing_is_overwritten_or_left_half_done(shards, tmp_path, monkeypatch):
    checkpoint = open_checkpoint(shards)
    for target, message in [(shards.parent, "already exists"), (tmp_path / "a" / "b", "does not exist")]:
        with pytest.raises(RequestError, match=message):
            convert(checkpoint, target)

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(shutil, "copyfile", interrupt)
    with pytest.raises(KeyboardInterrupt):
        convert(checkpoint, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_later_format_is_refused(shards, tmp_path):
    convert(open_checkpoint(shards), tmp_path)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"samebits_format": 2}))
    with pytest.raises(CheckpointError, match=r"format 2.*upgrade samebits"):
        open_checkpoint(tmp_path)
