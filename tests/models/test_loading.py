"""File formats, tensor spellings, bad checkpoints and the fingerprint."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from samebits import memory
from samebits.checkpoints import huggingface
from samebits.checkpoints.source import Checkpoint, StoredTensors
from samebits.errors import CheckpointError, ResourceError, SamebitsError
from samebits.interop.torch_tensors import as_tensor
from samebits.models import fingerprint
from samebits.models.families import families
from samebits.tensors import Tensor
from tests.models.oracles import HUB_TINY
from tests.models.published import MIXTRAL
from tests.support import (
    BACKEND,
    as_prompts,
    greedy,
    load,
    random_ids,
    run_python,
    save,
    tiny_config,
    tiny_folder,
    tiny_oracle,
)
from tests.synthetic import stored_shapes

NAME, DOWN = "mixtral-plain", "model.layers.1.block_sparse_moe.experts.3.w2.weight"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprint, "_cache_folder", lambda: tmp_path / "cache")
    return tmp_path / "cache"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(tiny_folder(NAME), tmp_path / "model")


@pytest.fixture
def sharded():
    return save(tiny_oracle(NAME), max_shard_size="200KB")


def identity(model, **options):
    llm = load(model, **options)
    return llm.fingerprint, llm.score(as_prompts(random_ids(0, 30)))[0].tobytes()


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, changes):
    tensors = load_file(folder / "model.safetensors") | changes
    save_file({name: value for name, value in tensors.items() if value is not None}, folder / "model.safetensors")


def to_bin(folder, **options):
    """Replace the safetensors files, sharded or not, by torch's."""
    import torch
    from safetensors.torch import load_file

    def renamed(text):
        return re.sub(r"\bmodel([-\w]*)\.safetensors", r"pytorch_model\1.bin", text)

    for file in list(folder.glob("model*.safetensors*")):
        if file.suffix == ".json":
            (folder / renamed(file.name)).write_text(renamed(file.read_text()))
        else:
            torch.save(load_file(file), folder / renamed(file.name), **options)
        file.unlink()
    return folder


def assert_refused(model, message, kind=CheckpointError):
    with pytest.raises(kind, match=message) as caught:
        load(model)
    assert "\n" not in str(caught.value)


# Spellings and formats


@pytest.mark.slow
@pytest.mark.parametrize("name", HUB_TINY)
def test_published_saved_and_live_spellings_are_one_model(name):
    oracle, saved = tiny_oracle(name), tiny_folder(name)
    live = {key: as_tensor(value) for key, value in oracle.state_dict().items()}
    expected = identity(saved)
    assert identity(Checkpoint("live", oracle.config.to_dict(), lambda: StoredTensors(live))) == expected

    # transformers saves the published tensor names. A tiny config has the published spellings of its options.
    stored = huggingface.open_checkpoint(str(saved), None).open_tensors()
    assert {key: tensor.shape for key, tensor in stored.tensors.items()} == stored_shapes(tiny_config(name))
    assert identity(Checkpoint("published", tiny_config(name), lambda: stored)) == expected


def test_every_format_gives_the_same_bits_and_fingerprint(folder, sharded):
    expected = identity(folder)
    shards = sorted(sharded.glob("*.safetensors"))
    assert len(shards) > 2
    for model in (folder / "model.safetensors", folder / "config.json", sharded, shards[1]):
        assert identity(model) == expected
    assert identity(sharded / "model.safetensors.index.json") == expected
    assert identity(to_bin(sharded)) == identity(to_bin(folder)) == identity(folder / "pytorch_model.bin") == expected


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("zipped", [True, False])
def test_torch_files_with_tied_strided_and_unused_tensors(tmp_path, dtype, zipped):
    import torch

    oracle = tiny_oracle("gpt2-plain")
    saved = save(oracle, dtype)
    state = {k: v.T.contiguous().T if v.ndim == 2 else v for k, v in oracle.state_dict().items()}
    state["transformer.h.0.attn.bias"] = torch.ones(1, 1, 8, 8, dtype=torch.bool)
    torch.save(state, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    shutil.copy(saved / "config.json", tmp_path)
    assert identity(tmp_path) == identity(saved)


def test_a_named_file_is_the_one_that_loads(folder):
    expected = identity(folder)
    shutil.copy(folder / "model.safetensors", folder / "older.safetensors")
    edit_tensors(folder, {DOWN: np.zeros((72, 40), np.float32)})
    assert identity(folder / "older.safetensors") == expected != identity(folder)
    (folder / "model.gguf").write_bytes(b"GGUF")
    assert_refused(folder / "model.gguf", "model.gguf is not a supported checkpoint file")


def test_a_head_that_differs_from_the_embedding_is_used_though_the_config_ties_them(folder):
    expected = identity(folder)
    edit_json(folder / "config.json", tie_word_embeddings=True)
    assert identity(folder) == expected


def test_a_config_saved_with_a_byte_order_mark(folder):
    expected, config = identity(folder), folder / "config.json"
    config.write_text(config.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert identity(folder) == expected


def test_end_ids_come_from_both_files(folder):
    edit_json(folder / "config.json", eos_token_id=5)
    edit_json(folder / "generation_config.json", eos_token_id=[7, 9, 5000])
    llm = load(folder)
    for end in (5, 7, 9):
        output = llm.generate(as_prompts([1]), greedy(4, logit_bias={end: 100}), use_tqdm=False)[0].outputs[0]
        assert (output.token_ids, output.finish_reason) == ([end], "stop")


# Bad input


def test_an_unknown_model(tmp_path, monkeypatch):
    def not_found(*_, **__):
        raise OSError("404 Client Error\n\nRepository Not Found")

    assert_refused(tmp_path / "no" / "such", "unknown model .*no such folder, and it is not a hub name")
    assert_refused(tmp_path, "has no config.json")
    monkeypatch.setattr(huggingface.huggingface_hub, "snapshot_download", not_found)
    assert_refused("nobody/nothing", r"unknown model 'nobody/nothing'.*\(404 Client Error\)")


def test_weights_that_the_hub_cannot_give_are_not_called_missing(folder, monkeypatch):
    from huggingface_hub.errors import LocalEntryNotFoundError

    def from_cache(_, name, revision):
        if not (folder / name).exists():
            raise LocalEntryNotFoundError("offline mode is on")
        return folder / name

    expected = identity(folder)
    monkeypatch.setattr(huggingface.huggingface_hub, "snapshot_download", lambda *_, **__: to_bin(folder))
    monkeypatch.setattr(huggingface.huggingface_hub, "hf_hub_download", from_cache)
    assert identity("some/model") == expected
    (folder / "pytorch_model.bin").unlink()
    assert_refused("some/model", "could not download model.safetensors of some/model: offline mode is on")


def test_an_unknown_family_lists_the_supported_ones(folder):
    edit_json(folder / "config.json", model_type="mamba")
    assert_refused(folder, f"'mamba'.*{', '.join(sorted(families()))}")


@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
@pytest.mark.parametrize("text", ["", '{"a": 1,}', "[]", "[" * 100_000], ids=["empty", "comma", "list", "deep"])
def test_broken_json(folder, file, text):
    (folder / file).write_text(text)
    assert_refused(folder, f"{file} (is not valid JSON|must hold a JSON object)")


@pytest.mark.parametrize("value", ["</s>", [2, None], 1.5])
def test_end_ids_that_are_not_integers(folder, value):
    edit_json(folder / "generation_config.json", eos_token_id=value)
    assert_refused(folder, "eos_token_id must be an integer")


def test_no_weights(folder):
    (folder / "model.safetensors").unlink()
    assert_refused(folder, "has no weights: there is no model.safetensors or pytorch_model.bin")


@pytest.mark.parametrize("convert", [Path, to_bin])
def test_a_shard_that_is_truncated_a_pointer_or_missing(sharded, convert):
    shard = next(convert(sharded).glob("*-00002-of-*"))
    whole = shard.read_bytes()
    for size in (len(whole) - 100, len(whole) // 2, 20, 0):
        shard.write_bytes(whole[:size])
        assert_refused(sharded, f"{shard.name} is .*damaged")
    shard.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
    assert_refused(sharded, f"{shard.name} is a Git LFS pointer")
    shard.unlink()
    assert_refused(sharded, f"lacks the shard {shard.name}")


def test_a_tensor_in_two_shards(sharded):
    first, second, *_ = sorted(sharded.glob("*.safetensors"))
    shutil.copy(first, second)
    assert_refused(sharded, f"is in {second.name} and in another shard")


@pytest.mark.parametrize("places", [None, {"a": "../model.safetensors"}, {"a": 1}])
def test_a_broken_index(sharded, places):
    edit_json(sharded / "model.safetensors.index.json", weight_map=places)
    assert_refused(sharded, "must have a weight_map that names files in its own folder")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({DOWN: None}, f"lacks the tensor {DOWN}$"),
        ({DOWN: None, "lm_head.weight": None}, f"lacks 2 tensors .lm_head.weight, {DOWN}"),
        ({"score.weight": np.zeros(3, np.float32)}, "has the tensor score.weight, which its config has no use for"),
        ({"norm.weight": np.zeros(72, np.float32)}, "both with and without the prefix"),
        ({DOWN: np.zeros((40, 72), np.float32)}, rf"{DOWN} has the shape \[40, 72\], but the config implies \[72, 40"),
        ({DOWN: np.zeros((), np.float32)}, rf"{DOWN} has the shape \[\]"),
        ({DOWN: np.zeros((72, 40), np.int8)}, f"{DOWN} is not one of .*quantised"),
        ({DOWN: np.zeros((72, 40), np.float64)}, f"{DOWN} is float64: set dtype"),
    ],
)
def test_missing_left_over_and_misshapen_tensors(folder, changes, message):
    edit_tensors(folder, changes)
    assert_refused(folder, message)


def test_a_missing_tensor_is_named_in_the_checkpoints_own_spelling():
    oracle = tiny_oracle(NAME)
    live = {key: as_tensor(value) for key, value in oracle.state_dict().items()}
    del live["model.layers.1.mlp.experts.down_proj"]
    checkpoint = Checkpoint("live", oracle.config.to_dict(), lambda: StoredTensors(live))
    assert_refused(checkpoint, "lacks the tensor model.layers.1.mlp.experts.down_proj$")


def test_a_torch_file_never_runs_its_code(folder, tmp_path):
    import torch

    class Toucher:
        def __reduce__(self):
            return Path.touch, (tmp_path / "touched",)

    torch.save({"lm_head.weight": Toucher()}, to_bin(folder) / "pytorch_model.bin")
    assert_refused(folder, "lacks .*tensors")
    assert not (tmp_path / "touched").exists()


@pytest.mark.skipif(BACKEND != "cpu", reason="it limits main memory")
def test_a_model_too_large_is_refused_before_any_weight_is_fetched_or_read(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "available_bytes", lambda: 16 * 10**9)
    (tmp_path / "config.json").write_text(json.dumps(MIXTRAL))
    assert_refused(tmp_path, "too large: its weights need 93.4 GB, and 16.0 GB of main memory", ResourceError)

    # In float32 this one needs twice what its config alone shows.
    config = MIXTRAL | {"num_hidden_layers": 4}
    tensors = {name: Tensor(shape, np.dtype("f4"), pytest.fail) for name, shape in stored_shapes(config).items()}
    assert_refused(Checkpoint("wide", config, lambda: StoredTensors(tensors)), "need 24.3 GB", ResourceError)


@pytest.mark.slow
def test_the_command_line_reports_a_bad_checkpoint_in_one_line(folder):
    edit_tensors(folder, {DOWN: None})
    result = run_python("-m", "samebits", "generate", "--model", folder, "hello")
    assert (result.returncode, result.stdout, result.stderr) == (1, "", f"error: {folder} lacks the tensor {DOWN}\n")


# The fingerprint


def test_the_fingerprint_changes_with_all_that_decides_the_bits_and_nothing_else(folder):
    seen = [load(folder).fingerprint]
    edit_json(folder / "config.json", attention_dropout=0.5)
    assert load(folder, threads=1, max_num_seqs=3, enable_prefix_caching=False).fingerprint == seen[0]
    seen.append(load(folder, dtype="bfloat16").fingerprint)
    assert seen[1] == load(tiny_folder(NAME, "bfloat16")).fingerprint

    weight = load_file(folder / "model.safetensors")[DOWN]
    weight.view(np.int32)[-1, -1] ^= 1
    edit_tensors(folder, {DOWN: weight})
    seen.append(load(folder).fingerprint)
    for changes in ({"rms_norm_eps": 1e-3}, {"sliding_window": 9}, {"eos_token_id": 4}):
        edit_json(folder / "config.json", **changes)
        seen.append(load(folder).fingerprint)
    assert len(set(seen)) == len(seen)


def test_the_fingerprint_is_paid_for_once_for_each_file(folder, monkeypatch):
    expected = load(folder).fingerprint
    monkeypatch.setattr(fingerprint, "_hash_tensor", lambda _: pytest.fail("hashed again"))
    assert load(folder).fingerprint == expected
    edit_json(folder / "generation_config.json", temperature=0.5)
    assert load(folder).fingerprint == expected


def test_a_damaged_or_unwritable_cache_does_not_change_the_fingerprint(folder, cache):
    expected = load(folder).fingerprint
    for damage in (b"", b"\xff" * 64):
        next(cache.iterdir()).write_bytes(damage)
        assert load(folder).fingerprint == expected
    shutil.rmtree(cache)
    cache.touch()
    assert load(folder).fingerprint == expected


@pytest.mark.parametrize("during_hashing", [False, True])
def test_files_replaced_after_loading_never_lend_their_fingerprint(folder, monkeypatch, cache, during_hashing):
    llm, file = load(folder), folder / "model.safetensors"
    if during_hashing:
        monkeypatch.setattr(fingerprint, "_hash_tensor", lambda _: file.touch() or "")
    else:
        edit_tensors(folder, {DOWN: np.zeros((72, 40), np.float32)})
    with pytest.raises(SamebitsError, match="changed after loading"):
        _ = llm.fingerprint
    assert not cache.exists()
