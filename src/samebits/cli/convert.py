"""`samebits convert`"""

from pathlib import Path
from typing import Annotated

import typer

from samebits.errors import check_number


def register(app: typer.Typer) -> None:
    app.command()(convert)


def convert(
    path: Annotated[str, typer.Argument(help="A hub name, a folder or a checkpoint file.")],
    out: Annotated[Path, typer.Argument(help="The folder to write. It must be new or empty.")],
    revision: Annotated[str | None, typer.Option(help="The hub branch, tag or commit.")] = None,
    dtype: Annotated[str, typer.Option(help="Convert the weights to bfloat16, float16 or float32.")] = "auto",
    shard_gb: Annotated[float, typer.Option(help="The size, in GB, at which a new file starts.")] = 5,
) -> None:
    """Write any checkpoint as one safetensors folder, which gives the same bits and the same fingerprint."""
    from samebits.checkpoints import open_checkpoint
    from samebits.memory import format_bytes
    from samebits.models import conversion

    check_number("--shard-gb", shard_gb, 0, 1e6, above_low=True)
    tensors = conversion.convert(open_checkpoint(path, revision), out, dtype, int(shard_gb * 1e9), show_progress=True)
    print(f"Wrote {len(tensors):,} tensors ({format_bytes(sum(t.nbytes for t in tensors.values()))}) to {out}")
