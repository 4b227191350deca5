"""Reading users' files, and writing results so that nothing is lost or half done."""

import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from samebits.errors import RequestError

MAX_LINE_CHARACTERS = 64_000_000


@contextmanager
def at_line(path: Path, number: int) -> Iterator[None]:
    """Put the place into any RequestError."""
    try:
        yield
    except RequestError as error:
        raise RequestError(f"{path}, line {number}: {error}") from None


def read_json_lines(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each object of a JSON Lines file, with its line number. Blank lines are passed over."""
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
            if line.strip():
                with at_line(path, number):
                    value = _parse_object(line)
                yield number, value


def _parse_object(line: str) -> dict[str, Any]:
    if len(line) > MAX_LINE_CHARACTERS:
        raise RequestError(f"longer than the limit of {MAX_LINE_CHARACTERS:,} characters")
    try:
        line.encode()
        value = json.loads(line, object_pairs_hook=_without_repeats, parse_constant=_refuse_constant)
    except UnicodeError:
        raise RequestError("not UTF-8 text; save the file as UTF-8") from None
    except json.JSONDecodeError as error:
        raise RequestError(f"not one JSON object ({error.msg}, at column {error.pos + 1})") from None
    except (ValueError, RecursionError) as error:
        raise RequestError(str(error)) from None
    if not isinstance(value, dict):
        raise RequestError("not a JSON object; each line must be one, in braces")
    return value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value: dict[str, Any] = {}
    for key, item in pairs:
        if key in value:
            raise RequestError(f"the field {key!r} appears twice")
        value[key] = item
    return value


def _refuse_constant(name: str) -> None:
    raise RequestError(f"{name} is not a JSON value")


@contextmanager
def replacing(path: Path) -> Iterator[IO[str]]:
    """A text file that takes the place of `path` only once it is whole. A device or pipe is written directly."""
    if path.exists() and not path.is_file():
        with path.open("w", encoding="utf-8", newline="\n") as file:
            yield file
        return
    path = path.resolve()
    if not path.parent.is_dir():
        raise RequestError(f"cannot write {path}: its folder does not exist")
    partial = path.with_name(f"{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("x", encoding="utf-8", newline="\n") as file:
            if path.exists():
                shutil.copymode(path, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
