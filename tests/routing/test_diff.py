"""`samebits routing diff`"""

import base64
import io
import json
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from samebits import SamebitsError
from samebits.routing import diff, trace
from samebits.routing.trace import Routes
from tests.routing.helpers import HEADER, command, random_experts, save_trace


def runs():
    return [Routes(index, random_experts(index, 20), np.arange(20)) for index in range(3)]


@pytest.fixture
def ours(tmp_path):
    return save_trace(tmp_path / "ours", runs())


def in_base64(array):
    np.save(buffer := io.BytesIO(), array)
    return base64.b64encode(buffer.getvalue()).decode()


@given(st.sets(st.tuples(st.integers(0, 2), st.integers(0, 19), st.integers(0, 2))), st.permutations(range(3)))
def test_the_first_of_any_changes_is_named(ours, monkeypatch, changes, order):
    monkeypatch.setattr(trace, "_ROUTES_PER_LINE", 42)
    monkeypatch.setattr(diff, "_ROUTES_AT_ONCE", 30)
    changed = runs()
    for request, token, layer in changes:
        changed[request].experts[token, layer] = (changed[request].experts[token, layer] + 1) % 6
    theirs = save_trace(ours.with_name("theirs"), [changed[index] for index in order])
    code, printed = command("routing", "diff", ours, theirs)
    if not changes:
        assert (code, printed) == (0, "the same: 3 requests, 180 routes\n")
        return
    request, token, layer = min(changes)
    assert code == 1 and printed.splitlines() == [
        f"first difference: request '{request}', token {token}, layer {HEADER.layers[layer]}",
        f"  experts {runs()[request].experts[token, layer].tolist()} in {ours}",
        f"  experts {changed[request].experts[token, layer].tolist()} in {theirs}",
        f"different: {len({change[0] for change in changes})} of 3 requests, "
        f"and {len(changes)} of 180 routes that follow the same tokens",
    ]


def test_other_inputs_are_not_blamed_on_routing(ours):
    changed = runs()
    changed[1].token_ids[7], changed[1].experts[7:] = 99, 0
    result = diff.compare(ours, save_trace(ours.with_name("theirs"), changed))
    assert result.first == diff.Parting(diff.Name("1", 0), 7, None, "token id", (7, 99))
    assert (result.routes, result.different_routes) == (3 * 47, 0)


def test_missing_tokens_and_requests_are_differences(ours):
    theirs = save_trace(ours.with_name("theirs"), [runs()[0].rows(slice(0, 15))])
    code, printed = command("routing", "diff", ours, theirs, "--request", 0)
    assert code == 1 and "request '0', token 15\n  length 20" in printed and "only in" not in printed
    code, printed = command("routing", "diff", ours, save_trace(theirs, [*runs(), runs()[2], runs()[2]]))
    assert code == 1 and f"only in {theirs}: request '2', sample 1 and 1 more" in printed


def test_order_counts_between_traces_unless_told(ours):
    theirs = save_trace(ours.with_name("theirs"), [Routes(run.id, run.experts[..., ::-1]) for run in runs()])
    np.savez(arrays := ours.with_name("theirs.npz"), *(run.experts[..., ::-1] for run in runs()))
    cases = [theirs], [theirs, "--unordered"], [arrays], [arrays, "--ordered"]
    assert [command("routing", "diff", ours, *case)[0] for case in cases] == [1, 0, 0, 1]


@pytest.mark.parametrize("form", ["npy", "npz", "lists", "replies", "all layers"])
@pytest.mark.parametrize("swapped", [False, True])
def test_plain_arrays(ours, form, swapped):
    arrays, options = [run.experts for run in runs()], {}
    arrays[2][11, 1, 0] = -1
    path = ours.with_name({"npy": "a.npy", "npz": "a.npz", "all layers": "a.npz"}.get(form, "a.jsonl"))
    if form == "npy":
        np.save(path, np.asfortranarray(arrays[2].astype(">i4")))
        options = {"request": "2"}
    elif form == "npz":
        np.savez_compressed(path, **{str(index): arrays[index] for index in (1, 0, 2)})
    elif form == "all layers":
        np.savez(path, *(np.insert(array, [0, 1], 0, axis=1) for array in arrays))
    elif form == "lists":
        path.write_text("\n".join(json.dumps({"routed_experts": array.tolist()}) for array in arrays))
    else:
        replies = [{"id": f"cmpl-{id(array)}", "choices": [{"routed_experts": in_base64(array)}]} for array in arrays]
        path.write_text("\n".join(map(json.dumps, replies)))
        with pytest.raises(SamebitsError, match="--by-position"):
            diff.compare(ours, path)
        options = {"by_position": True}
    result = diff.compare(*((path, ours) if swapped else (ours, path)), **options)
    assert (result.first.token, result.first.layer, result.different_routes, result.unpaired) == (11, 3, 1, ([], []))
    assert result.first.request.id == "2" or (swapped and form == "replies")


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_no_form_runs_code(ours):
    witness = ours.with_name("witness")
    array = np.array([[[Touch(witness)]]])
    np.save(ours.with_name("a.npy"), array)
    np.savez(ours.with_name("a.npz"), array)
    ours.with_name("b.npy").write_bytes(pickle.dumps(array))
    ours.with_name("a.jsonl").write_text(json.dumps({"routed_experts": in_base64(array)}))
    for name in ("a.npy", "a.npz", "b.npy", "a.jsonl"):
        with pytest.raises(SamebitsError, match="cannot read"):
            diff.compare(ours, ours.with_name(name))
    assert not witness.exists()
    np.load(ours.with_name("a.npy"), allow_pickle=True)
    assert witness.exists()


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.zeros((20, 6), int), "3-dimensional"),
        (np.zeros((20, 3, 2)), "integers"),
        (np.zeros((20, 4, 2), int), r"\[3, 2\] in .* \[4, 2\] in"),
        (np.zeros((0, 3, 2), int), "no routes"),
        (np.full((20, 3, 2), 65536), "expert ids from"),
    ],
)
def test_a_wrong_array_is_named(ours, array, message):
    np.save(path := ours.with_name("a.npy"), array)
    with pytest.raises(SamebitsError, match=message):
        diff.compare(ours, path)


@pytest.mark.parametrize("name", ["a.npy", "a.npz"])
def test_a_truncated_array_is_named(ours, name):
    path = ours.with_name(name)
    (np.save if name == "a.npy" else np.savez_compressed)(path, runs()[0].experts)
    whole = path.read_bytes()
    for length in (0, 5, 40, len(whole) - 30):
        path.write_bytes(whole[:length])
        with pytest.raises(SamebitsError, match="cannot read"):
            diff.compare(ours, path)
