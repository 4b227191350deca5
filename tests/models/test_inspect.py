"""`samebits inspect`"""

import json
import shutil

import pytest
from typer.testing import CliRunner

from samebits import checkpoints
from samebits.checkpoints.source import Checkpoint
from samebits.cli import app
from samebits.errors import CheckpointError
from samebits.numerics import BLOCK
from tests.models.published import MIXTRAL, PHI3_4K, PHI3_128K
from tests.support import TINY, load, tiny_config, tiny_folder
from tests.synthetic import synthetic_checkpoint


@pytest.fixture
def inspect(tmp_path):
    """Of a config without weights."""

    def run(config, *options):
        (tmp_path / "config.json").write_text(json.dumps(config))
        output = (
            CliRunner().invoke(app, ["inspect", str(tmp_path / "config.json"), *options], catch_exceptions=False).stdout
        )
        return json.loads(output) if options else output

    return run


def test_a_window_and_the_end_ids_of_both_files(inspect, tmp_path):
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [32007, 32001]}')
    lines = [" ".join(line.split()) for line in inspect(PHI3_4K).splitlines()]
    assert {
        "family phi3",
        "parameters 3,821,079,552",
        "window 2,047 tokens",
        "scaling none",
        "end ids 32000, 32001, 32007",
        "weights 7.6 GB in bfloat16",
        "KV cache 393,216 bytes a token, about 804.9 MB for the longest sequence",
    } <= set(lines)


def test_longrope_and_the_memory_of_a_full_context(inspect):
    facts = inspect(PHI3_128K, "--json")
    assert (facts["window"], facts["scaling"]) == ("none", "longrope, with the long factors past 4,096 tokens")
    assert facts["memory"].startswith("59.2 GB for the weights and one full context")


def test_experts(inspect):
    facts = inspect(MIXTRAL, "--json")
    assert facts["parameters"] == "46,702,792,704, of which a token uses 12,879,925,248"
    assert facts["experts"] == "2 of 8 for each token, of width 14,336"
    facts = inspect(tiny_config("qwen2_moe-mixed"), "--json")
    assert facts["experts"] == "4 of 9 for each token, of width 24, and a shared one of width 52, in 1 of 2 layers"
    assert facts["window"] == "65 tokens, in 1 of 2 layers"


@pytest.mark.parametrize("name", TINY)
def test_every_family(inspect, name):
    assert inspect(tiny_config(name), "--json")["family"] == name.split("-")[0]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_kv_size_is_the_engines(inspect, dtype):
    config = tiny_config("mistral-window", dtype=dtype)
    ops = load(synthetic_checkpoint(config, dtype), device="cpu").model.decoder.ops
    assert inspect(config, "--json")["KV cache"].startswith(f"{ops.page_bytes(2, 2, 16) // BLOCK} bytes a token")


def test_a_model_that_would_not_load_is_refused(inspect):
    with pytest.raises(CheckpointError, match="quantised"):
        inspect(MIXTRAL | {"quantization_config": {"quant_method": "gptq"}})


def test_a_folders_files_are_checked_and_a_fault_follows_the_facts(tmp_path):
    folder = shutil.copytree(tiny_folder("gpt2-plain", "float16"), tmp_path / "model")
    (folder / "config.json").write_text(json.dumps(tiny_config("gpt2-plain")))
    facts = json.loads(CliRunner().invoke(app, ["inspect", str(folder), "--json"]).stdout)
    assert (facts["files"], facts["weights"]) == ("1, whose 28 tensors fit the config", "0.2 MB in float16")

    (folder / "model.safetensors").write_bytes(b"cut short")
    result = CliRunner().invoke(app, ["inspect", str(folder)])
    assert "gpt2" in result.stdout and "model.safetensors is damaged" in str(result.exception)


def test_a_readers_own_facts_are_shown_as_text_and_a_hub_model_is_not_fetched(monkeypatch):
    checkpoint = Checkpoint("some/model", PHI3_4K, pytest.fail, facts={"layout": "odd\x1b[2J\nline"})
    monkeypatch.setattr(checkpoints, "open_checkpoint", lambda *_: checkpoint)
    result = CliRunner().invoke(app, ["inspect", "some/model"])
    assert result.exit_code == 0 and result.stdout.split()[:3] == ["layout", r"odd\x1b[2J\nline", "family"]
