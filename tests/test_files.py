import os
import subprocess
import sys

import pytest

from samebits import files
from samebits.errors import RequestError

WRITE = """
import sys
from pathlib import Path
from samebits import files
with files.replacing(Path(f"/dev/{sys.argv[1]}")) as file:
    file.write("result\\n")
print("summary", file=getattr(sys, sys.argv[1]))
"""


@pytest.mark.parametrize("stream", ["stdout", "stderr"])
@pytest.mark.parametrize("mode", ["a", "w"])
def test_a_standard_stream_that_goes_to_a_file_keeps_all_that_is_written(tmp_path, stream, mode):
    with (tmp_path / "log").open(mode) as log:
        print("earlier", file=log, flush=True)
        subprocess.run([sys.executable, "-c", WRITE, stream], check=True, **{stream: log})
    assert (tmp_path / "log").read_text() == "earlier\nresult\nsummary\n"


@pytest.mark.parametrize(("locked", "cause"), [("results", "it is read-only"), (".", "its folder is read-only")])
def test_what_is_read_only_is_not_replaced(tmp_path, monkeypatch, locked, cause):
    path = tmp_path / "results"
    path.write_text("earlier")
    monkeypatch.setattr(os, "access", lambda place, _: not place.samefile(tmp_path / locked))  # root may write anywhere
    with pytest.raises(RequestError, match=cause), files.replacing(path) as file:
        file.write("later")
    assert path.read_text() == "earlier"


def test_the_longest_file_name(tmp_path):
    path = tmp_path / ("n" * 255)
    with files.replacing(path) as file:
        file.write("whole")
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "whole"


def test_a_number_past_the_floats_is_refused(tmp_path):
    path = tmp_path / "prompts.jsonl"
    path.write_text('{"id": 1e308}\n{"id": [-1e999]}\n')
    with pytest.raises(RequestError, match="line 2: the number -1e999 is too large"):
        list(files.read_json_lines(path))
