"""`samebits routing`, and the option with which other commands save a trace."""

from pathlib import Path
from typing import Annotated, Any

import typer

from samebits.errors import RequestError

TraceOption = Annotated[
    Path | None, typer.Option(help="Save the experts that each token went to here, for `samebits routing`.")
]


def trace_options(trace: Path | None, *other_files: Path | None) -> dict[str, Any]:
    """The engine options that --trace needs. `other_files` are those that the command reads or writes."""
    if trace is None:
        return {}
    _check_apart("--trace", trace, *other_files)
    return {"enable_return_routed_experts": True}


def _check_apart(option: str, path: Path, *others: Path | None) -> None:
    for other in filter(None, others):
        both_exist = path.exists() and other.exists()
        if (path.is_file() and path.samefile(other)) if both_exist else path.resolve() == other.resolve():
            raise RequestError(f"{option} would overwrite {other}")
