"""Peak memory and time of `samebits convert`, beside torch and safetensors converting one file at a time.

python -m benchmarks.convert_memory write FOLDER   # random weights in the shapes of en_moe_lm_15b
python -m benchmarks.convert_memory measure FOLDER
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

WIDTH, INNER, LAYERS, VOCABULARY, EXPERTS_PER_RANK = 768, 3072, 12, 51200, 8


def write(folder, ranks):
    """Each file has Adam's two float32 moments of its weights, as a training run leaves them."""
    import torch

    def linear(name, outputs, inputs=None):
        shapes = {"weight": (outputs, inputs) if inputs else (outputs,), "bias": (outputs,)}
        return {f"decoder.{name}.{part}": shape for part, shape in shapes.items()}

    def feed_forward(name):
        return linear(f"{name}.fc1", INNER, WIDTH) | linear(f"{name}.fc2", WIDTH, INNER)

    shared, experts = {"decoder.embed_tokens.weight": (VOCABULARY, WIDTH), **linear("layer_norm", WIDTH)}, {}
    for index in range(LAYERS):
        layer = f"layers.{index}"
        shared |= linear(f"{layer}.self_attn_layer_norm", WIDTH) | linear(f"{layer}.final_layer_norm", WIDTH)
        for role in ("q", "k", "v", "out"):
            shared |= linear(f"{layer}.self_attn.{role}_proj", WIDTH, WIDTH)
        if index % 2:
            shared[f"decoder.{layer}.moe_layer.gate.wg.weight"] = (ranks * EXPERTS_PER_RANK, WIDTH)
            for expert in range(EXPERTS_PER_RANK):
                experts |= feed_forward(f"{layer}.moe_layer.experts.{expert}")
        else:
            shared |= feed_forward(layer)
    model = {
        "decoder_layers": LAYERS,
        "decoder_embed_dim": WIDTH,
        "decoder_ffn_embed_dim": INNER,
        "decoder_attention_heads": 12,
        "share_decoder_input_output_embed": True,
        "moe_freq": 2,
        "moe_expert_count": ranks * EXPERTS_PER_RANK,
    }
    folder.mkdir(parents=True)
    for part, shapes in {"shared": shared, **{f"rank-{rank}": experts for rank in range(ranks)}}.items():
        weights = {name: (0.02 * torch.randn(shape)).half() for name, shape in shapes.items()}
        moments = {name: torch.zeros(2, *shape) for name, shape in shapes.items()}
        state = {"cfg": {"model": model}, "model": weights, "last_optimizer_state": moments}
        torch.save(state, folder / f"model-{part}.pt")


def with_torch(folder, out):
    """Less than a conversion: it neither renumbers the experts nor checks anything."""
    import torch
    from safetensors.torch import save_file

    for path in folder.glob("*.pt"):
        target = out / f"{path.stem}.safetensors"
        save_file(torch.load(path, weights_only=True, mmap=True)["model"], target)
        with target.open("rb+") as file:
            os.fsync(file.fileno())


def measure(folder):
    sizes = [path.stat().st_size for path in folder.glob("*.pt")]
    print(f"{len(sizes)} files, {sum(sizes) / 1e6:,.0f} MB in all, the largest {max(sizes) / 1e6:,.0f} MB")
    commands = {
        "samebits convert": ["samebits", "convert"],
        "torch.load, mmap=True": [__spec__.name, "torch"],
    }
    for name, command in 2 * list(commands.items()):  # the second round finds the files in the page cache
        with tempfile.TemporaryDirectory(dir=folder.parent) as out:
            start = time.perf_counter()
            child = subprocess.Popen([sys.executable, "-m", *command, folder, out], stdout=subprocess.DEVNULL)
            _, status, usage = os.wait4(child.pid, 0)
            seconds, written = time.perf_counter() - start, sum(path.stat().st_size for path in Path(out).iterdir())
        if status:
            sys.exit(f"{name} failed")
        print(
            f"{name:24}{usage.ru_maxrss * 1024 / 1e6:8,.0f} MB peak {seconds:6.1f} s {written / 1e6:8,.0f} MB written"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["write", "measure", "torch"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("out", type=Path, nargs="?", help="for the torch action, which measure runs")
    parser.add_argument("--ranks", type=int, default=3, help="the release has 64")
    arguments = parser.parse_args()
    if arguments.action == "write":
        write(arguments.folder, arguments.ranks)
    elif arguments.action == "measure":
        measure(arguments.folder)
    else:
        with_torch(arguments.folder, arguments.out)
