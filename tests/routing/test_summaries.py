"""`samebits routing stats`, `plot` and `balance`."""

import dataclasses
import json
from collections import Counter
from xml.etree import ElementTree

import numpy as np
import pytest

from samebits import SamebitsError
from samebits.routing import trace as trace_module
from samebits.routing.counts import count_routes
from samebits.routing.placement import Placement
from samebits.routing.plot import draw
from samebits.routing.trace import Header, Routes
from tests.routing.helpers import HEADER, command, random_experts, save_trace

SMALL = Header(experts=4, top_k=2, layers=(1,), depth=2, model="$\\a$ <b>\x00")


@pytest.fixture
def small(tmp_path):
    """Its counts are 6, 4, 2 and 0."""
    routes = np.array([[[0, 1]]] * 3 + [[[1, 0]], [[0, 2]], [[0, 2]]])
    return save_trace(tmp_path / "trace", [Routes("a", routes)], SMALL)


def stats(*arguments):
    return json.loads(command("routing", "stats", *arguments, "--json")[1])


def test_the_table(small):
    assert command("routing", "stats", small, "--ranks", 2)[1].splitlines() == [
        "1 request, 6 tokens, top 2 of 4 experts",
        "layer  imbalance  rank imbalance  unused  counts",
        "    1      2.000           1.667       1  6 4 2 0",
    ]
    [layer] = stats(small, "--ranks", 3)["layers"]
    assert (layer["unused"], layer["rank_loads"], layer["rank_imbalance"]) == ([3], [10, 2, 0], 2.5)


@pytest.mark.parametrize("request_id", [None, "7", "x"])
@pytest.mark.parametrize("choices", [1, 2])
@pytest.mark.parametrize("tokens", ["all", "prompt", "output"])
def test_counts(tmp_path, monkeypatch, request_id, choices, tokens):
    monkeypatch.setattr(trace_module, "_ROUTES_PER_LINE", 42)
    runs = [Routes(name, random_experts(seed, 30), prompt_tokens=9 + seed) for seed, name in enumerate((7, "x", 7))]
    selected = [run for run in runs if request_id in (None, str(run.id))]
    expected = Counter(
        (layer, expert)
        for run in selected
        for position, row in enumerate(run.experts.tolist())
        if tokens in ("all", "prompt" if position < run.prompt_tokens else "output")
        for layer, experts in zip(HEADER.layers, row, strict=True)
        for expert in experts[:choices]
    )
    options = ["--first-choice"] * (choices == 1) + ["--request", request_id] * bool(request_id)
    result = stats(save_trace(tmp_path / "trace", runs), "--tokens", tokens, *options)
    assert (result["requests"], result["tokens"]) == (len(selected), expected.total() / 3 / choices)
    assert {layer["layer"]: layer["counts"] for layer in result["layers"]} == {
        layer: [expected[layer, expert] for expert in range(6)] for layer in HEADER.layers
    }


def test_the_figure_shows_the_counts(small):
    experts, ranks, busiest, _ = draw(count_routes(small), Placement.in_order(SMALL, 2), "").axes
    assert experts.images[0].get_array().tolist() == [[2, 4 / 3, 2 / 3, None]]
    assert ranks.images[0].get_array().tolist() == [[5 / 3, 1 / 3]]
    assert busiest.patches[0].get_bbox().x1 == pytest.approx(5 / 3)
    assert [label.get_text() for label in experts.get_yticklabels()] == ["1"]


@pytest.mark.parametrize(("kind", "magic"), [("png", b"\x89PNG"), ("svg", b"<?xml")])
def test_a_picture_is_the_same_each_time(small, kind, magic):
    paths = [small.with_name(f"{name}.{kind}") for name in "ab"]
    for path in paths:
        assert command("routing", "plot", small, "--output", path)[0] == 0
    assert paths[0].read_bytes() == paths[1].read_bytes() and paths[0].read_bytes().startswith(magic)
    if kind == "svg":
        ElementTree.parse(paths[0])


def test_a_placement_is_written_and_read(small):
    path = small.with_name("placement.json")
    code, printed = command("routing", "balance", small, "--ranks", 2, "--output", path)
    assert code == 0 and "mean     1.667     1.000" in printed
    fields = json.loads(path.read_text())
    [layer] = fields.pop("slots")
    assert fields == dict(format="samebits-placement", version=1, model=SMALL.model, experts=4, layers=[1], ranks=2)  # noqa: C408
    assert np.shape(layer) == (2, 3) and set(np.ravel(layer)) == {0, 1, 2, 3}
    assert stats(small, "--placement", path)["layers"][0]["rank_loads"] == [6, 6]


@pytest.mark.parametrize("ranks", [1, 3, 4, 7])
def test_ranks_need_not_divide_the_experts(small, ranks):
    path = small.with_name("placement.json")
    assert command("routing", "balance", small, "--ranks", ranks, "--output", path)[0] == 0
    [before], [after] = (stats(small, *options)["layers"] for options in (["--ranks", ranks], ["--placement", path]))
    assert sum(after["rank_loads"]) == pytest.approx(12) and after["rank_imbalance"] <= before["rank_imbalance"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "version"),
        ({"format": None}, "not a placement"),
        ({"experts": 8}, "not for 4 experts"),
        ({"ranks": 3}, "each of 3 ranks"),
        ({"slots": []}, "each of 1 layers"),
        ({"slots": [[[0, 1], [2, 2]]]}, "no rank holds expert 3 of layer 1"),
        ({"slots": [[[0, 1], [2, 3, 4]]]}, "from 0 to 3"),
    ],
)
def test_a_damaged_placement_is_named(small, change, message):
    Placement.in_order(SMALL, 2).write(path := small.with_name("placement.json"))
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(SamebitsError, match=f"placement.json: .*{message}"):
        stats(small, "--placement", path)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("stats trace --request b", "no request with the id 'b'"),
        ("stats trace --tokens output", "no output tokens"),
        ("stats trace --ranks 0", "--ranks must be"),
        ("stats trace --placement trace", "not a placement"),
        ("plot trace --output a.txt", "must end in"),
        ("balance trace --ranks 2 --output trace", "would overwrite"),
        ("balance trace --ranks 2 --slots-per-rank 1", "from 2 to 4"),
        ("balance trace --ranks 2 --nodes 2", "must divide --groups"),
    ],
)
def test_bad_options_are_named(small, monkeypatch, arguments, message):
    monkeypatch.chdir(small.parent)
    with pytest.raises(SamebitsError, match=message):
        command("routing", *arguments.split())
    assert list(small.parent.iterdir()) == [small]


def test_other_fingerprints_are_pointed_out(small):
    other = save_trace(
        small.with_name("b"), trace_module.read_trace(small)[1], dataclasses.replace(SMALL, fingerprint="b")
    )
    code, printed = command("routing", "diff", small, other)
    assert code == 0 and "fingerprints differ" in printed
