"""The reader of `torch.save` files, against torch."""

import argparse
import collections
import enum
import os
import tracemalloc
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from samebits.checkpoints.pickled import TorchFile, as_dict, read_state_dict
from samebits.errors import CheckpointError

both_formats = pytest.mark.parametrize("zipped", [True, False])


def save(path, value, zipped=True, **options):
    torch.save(value, path, _use_new_zipfile_serialization=zipped, **options)
    return path


def tensors():
    base = torch.arange(120.0).reshape(4, 5, 6) / 7
    return {
        "whole": base,
        "transposed": base[1].T,
        "strided": base[1:, ::2, 3],
        "expanded": base[0, 0].expand(3, 6),
        "parameter": torch.nn.Parameter(base[2].clone()),
        "scalar": base[3, 4, 5],
        "empty": base[:0],
        **{str(dtype): base.to(dtype) for dtype in (torch.half, torch.bfloat16, torch.double, torch.long, torch.bool)},
    }


@both_formats
@pytest.mark.parametrize("protocol", [2, 5])
def test_tensors_are_what_torch_saved(tmp_path, zipped, protocol):
    saved = collections.OrderedDict(tensors())
    read = read_state_dict(save(tmp_path / "a.pt", saved, zipped, pickle_protocol=protocol))
    assert list(read) == list(saved)
    for name, tensor in read.items():
        assert (tensor.shape, f"torch.{tensor.dtype.name}") == (saved[name].shape, str(saved[name].dtype))
        np.testing.assert_array_equal(tensor.open().astype(np.float64), saved[name].detach().double().numpy())


class Call:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


class Colour(enum.Enum):
    RED = "red"


@both_formats
def test_no_code_runs(tmp_path, zipped):
    marker = tmp_path / "ran"
    calls = [Call(os.mkdir, str(marker)), Call(exec, f"open({str(marker)!r}, 'w')"), Call(getattr, marker, "touch")]
    others = [
        np.arange(3),
        {1, 2},
        b"\xff",
        collections.deque([1, 2]),
        collections.defaultdict(list, a=[1]),
        Colour.RED,
    ]
    path = save(tmp_path / "a.pt", {"x": calls + others, "args": argparse.Namespace(a=1), "w": torch.ones(2)}, zipped)
    file = TorchFile(path)
    assert list(file.tensors(file.root)) == ["w"] and as_dict(file.root["args"]) == {"a": 1}
    assert not marker.exists()


@both_formats
def test_tensors_that_are_not_used_are_not_read(tmp_path, zipped):
    path = save(tmp_path / "a.pt", {"optimizer": {"moments": torch.ones(4 << 20)}, "w": torch.ones(2)}, zipped)
    tracemalloc.start()
    assert read_state_dict(path)["w"].read().tolist() == [1, 1]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20


@both_formats
def test_a_file_cut_anywhere_is_named(tmp_path, zipped):
    path = save(tmp_path / "cut.pt", tensors(), zipped)
    whole = path.read_bytes()
    for length in [0, 1, *range(2, len(whole), 97), len(whole) - 1]:
        path.write_bytes(whole[:length])
        with pytest.raises(CheckpointError, match=r"cut\.pt is truncated or damaged"):
            read_state_dict(path)


@both_formats
@given(place=st.floats(0, 1, exclude_max=True), byte=st.integers(0, 255))
def test_a_changed_byte_gives_tensors_or_a_named_error(tmp_path, zipped, place, byte):
    path = save(tmp_path / "changed.pt", {"w": torch.ones(2, 3), "b": torch.ones(2)}, zipped)
    content = bytearray(path.read_bytes())
    content[int(place * min(len(content), 500))] = byte
    path.write_bytes(content)
    try:
        for tensor in read_state_dict(path).values():
            assert tensor.open().shape == tensor.shape
    except CheckpointError as error:
        assert "changed.pt" in str(error)


def test_files_that_only_look_like_checkpoints(tmp_path):
    path = tmp_path / "a.pt"
    path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n")
    with pytest.raises(CheckpointError, match="git lfs pull"):
        TorchFile(path)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a/data.pkl", "text")
    with pytest.raises(CheckpointError, match="compressed archive"):
        TorchFile(path)
