"""DeepSpeed's top-1 and top-2 gates, as options of the router."""

import json
import os

import numpy as np
import pytest
from safetensors.numpy import save_file

from samebits.models.gating import Gating, noise_keys
from samebits.ops.interface import Kind
from tests.support import load, random_ids, run_python
from tests.vision.oracles import MoeLlava, picture

LOGITS = [[2, 1, 0, -1], [3, 2, 0, 1], [1.5, 0, 1, -1], [2, 1.5, 0, 0.5], [0, 2, 1, -1], [1, 0.5, -1, 0]]


@pytest.fixture(scope="module")
def models():
    return {k: load(MoeLlava("phi", k=k).save()) for k in (1, 2)}


def table(llm, logits, slots=None, seed=None):
    """[rows, experts] weights, from the router that the model's config gave it."""
    ops, router, rows = llm.model.decoder.ops, llm.engine.spec.layers[0].router, len(logits)
    gating = Gating(rows=rows, slots=slots, counted_rows=rows)
    if seed is not None:
        gating.sampled_rows, gating.keys = np.arange(rows), noise_keys(seed, range(rows))
    with ops.record() as program:
        source = ops.input(ops.rows(rows), router.experts, Kind.FLOAT)
        _, ids, weights = gating.route(ops, source, router, 0)
    ops.write(source, np.array(logits, np.float32))
    program.run()
    result = np.zeros((rows, router.experts + 1))  # the last column takes the dropped routes
    np.put_along_axis(result, ops.read(ids, slice(rows)), ops.read(weights, slice(rows)), axis=1)
    return result[:, :-1]


def test_vectors_from_deepspeed(models):
    near, far = [0.6225, 0.3775], [0.7311, 0.2689]
    top2 = [[*far, 0, 0], [*far, 0, 0], [near[0], 0, near[1], 0], [*near, 0, 0], [0, *far, 0], [*near, 0, 0]]
    two_slots = [[*far, 0, 0], [1, 0, 0, 0], [0, 0, 1, 0], [0] * 4, [0, *far, 0], [0] * 4]
    top1 = np.eye(4)[[0, 0, 0, 0, 1, 0]] * np.array([[0.6439, 0.6439, 0.5231, 0.5089, 0.6439, 0.4740]]).T
    np.testing.assert_allclose(table(models[2], LOGITS), top2, atol=1e-4)
    np.testing.assert_allclose(table(models[2], LOGITS, slots=2), two_slots, atol=1e-4)
    np.testing.assert_allclose(table(models[1], LOGITS), top1, atol=1e-4)


@pytest.mark.slow
@pytest.mark.skipif("SAMEBITS_ORACLES" not in os.environ, reason="SAMEBITS_ORACLES names a folder with DeepSpeed")
def test_against_deepspeed_itself(models, tmp_path):
    logits, ids, draws = np.tile(LOGITS, (10, 1)).astype(np.float32), [5, -200, *random_ids(0, 20)], 200
    (path := tmp_path / "job.json").write_text(json.dumps({"logits": logits.tolist(), "ids": ids, "draws": draws}))
    places = os.pathsep.join([os.environ["SAMEBITS_ORACLES"], os.environ.get("PYTHONPATH", "")])
    options = {"PYTHONPATH": places, "DS_ACCELERATOR": "cpu", "TORCHDYNAMO_DISABLE": "1"}
    run = run_python("-m", "tests.vision.deepspeed_oracle", path, **options)
    assert run.returncode == 0, run.stderr
    theirs = json.loads(path.read_text())

    np.testing.assert_allclose(table(models[1], logits), theirs["top1"], atol=1e-6)
    np.testing.assert_allclose(table(models[2], logits), theirs["top2"], atol=1e-6)
    np.testing.assert_allclose(table(models[2], logits, slots=15), theirs["dropping"], atol=1e-6)

    # On the same logits DeepSpeed's default differs at every call. A seed here repeats, with the same distribution.
    assert len({json.dumps(one) for one in theirs["sampled"][:3]}) == 3
    assert (table(models[2], logits, seed=0) == table(models[2], logits, seed=0)).all()
    ours = table(models[2], np.tile(logits, (draws, 1)), seed=0).reshape(-1, len(LOGITS), 4)
    sampled = np.reshape(theirs["sampled"], ours.shape)
    np.testing.assert_allclose((ours > 0).mean(0), (sampled > 0).mean(0), atol=0.06)  # 3.8 standard errors or more
    np.testing.assert_allclose(ours.max(0), sampled.max(0), atol=1e-6)

    for k, model in zip((1, 2), theirs["models"], strict=True):
        folder = MoeLlava("phi", k=k).save()
        save_file({name: np.float32(values) for name, values in model["tensors"].items()}, folder / "model.safetensors")
        scores = load(folder).score({"prompt_token_ids": ids, "multi_modal_data": {"image": picture(0)}})[0]
        expected = np.array(model["logprobs"])[np.arange(-21, -1), ids[-20:]]
        np.testing.assert_allclose(scores[-20:], expected, atol=3e-4)
