"""Pictures, markers, messages and tokenizers."""

import base64
import io
import unicodedata
from functools import cache

import numpy as np
import pytest
import tiktoken
import transformers
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from samebits import SamebitsError
from samebits.inputs.images import prepare_image
from samebits.inputs.tiktoken_files import PATTERN, read_tiktoken
from samebits.spec import Framing
from tests.support import greedy, load, tiny_folder
from tests.vision.oracles import folder, picture, scratch_folder, write_tiktoken

CROPPED = Framing(32, 36, 3, None)


@cache
def model(kind):
    return load(folder(kind))


def encoded(image, kind="PNG"):
    image.save(file := io.BytesIO(), kind)
    return file.getvalue()


@given(st.integers(4, 150), st.integers(4, 150))
def test_framing_gives_the_pixels_of_transformers(width, height):
    image, sizes = picture(0, (width, height)), {"size": {"shortest_edge": 36}, "crop_size": 32}
    processors = {
        CROPPED: transformers.CLIPImageProcessorPil(**sizes),
        Framing(32, 36, 3, (122, 116, 104)): transformers.LlavaImageProcessorPil(**sizes, do_pad=True),
        Framing(32, None, 3, None): transformers.SiglipImageProcessorPil(size={"height": 32, "width": 32}),
    }
    for framing, processor in processors.items():
        expected = processor(image, do_rescale=False, do_normalize=False).pixel_values[0]
        np.testing.assert_array_equal(prepare_image(image, framing).pixels, np.transpose(expected, (1, 2, 0)))


@pytest.mark.parametrize(
    ("mode", "kind"), [("L", "JPEG"), ("1", "PNG"), ("CMYK", "JPEG"), ("P", "GIF"), ("RGBA", "PNG"), ("LA", "PNG")]
)
def test_every_kind_of_picture_reads_as_its_rgb_form(tmp_path, mode, kind):
    (path := tmp_path / "picture").write_bytes(encoded(picture(0).convert(mode), kind))
    expected = prepare_image(Image.open(path).convert("RGB"), CROPPED)
    assert prepare_image(path, CROPPED) == prepare_image(path.read_bytes(), CROPPED) == expected
    assert expected.pixels.std() > 20


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "PPM"])
def test_16_bit_grey_is_scaled(kind):
    grey = picture(0).convert("L")
    deep = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    assert prepare_image(encoded(deep, kind), CROPPED) == prepare_image(grey, CROPPED)


def test_prompts_about_one_picture_hold_one_copy_of_it():
    first, again, other = (prepare_image(encoded(picture(seed)), CROPPED) for seed in (0, 0, 1))
    assert first.pixels is again.pixels and (first.pixels != other.pixels).any()


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "is damaged"),
        (encoded(picture(0), "JPEG")[:700], "cannot be read"),
        (encoded(picture(0), "EPS"), "not one of JPEG"),
        (b"P6 9000 10 255 ", "9,000 x 10 pixels"),
        (b"P6 90000 90000 255 ", "too large"),
        (encoded(Image.new("L", (1, 500))), "100 times"),
        (encoded(Image.new("F", (9, 9)), "TIFF"), "32-bit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_picture_is_named(tmp_path, contents, message):
    (path := tmp_path / "bad.jpg").write_bytes(contents)
    with pytest.raises(SamebitsError, match=f"bad.jpg .*{message}"):
        prepare_image(path, CROPPED)


@pytest.mark.parametrize("kind", ["phi", "llava"])
@pytest.mark.parametrize(
    ("text", "count", "message"),
    [
        ("Why?", 1, "has 0 for 1"),
        ("<image>", 0, "has 1 for 0"),
        ("<image>", 2, "has 1 for 2"),
        ("<image>", 99, "too long"),
    ],
)
def test_markers_must_match_the_pictures(kind, text, count, message):
    with pytest.raises(SamebitsError, match=message):
        model(kind).request({"prompt": text, "multi_modal_data": {"image": [picture(0)] * count}}, greedy(1))


def test_a_model_without_a_tower_refuses_pictures():
    with pytest.raises(SamebitsError, match="no image tower"):
        load(tiny_folder("llama-plain")).generate({"prompt_token_ids": [1], "multi_modal_data": {"image": picture(0)}})


def test_messages_take_data_urls_and_never_paths(tmp_path):
    def request(part):
        return model("phi").chat_request([{"role": "user", "content": [part]}], greedy(1))

    picture(0).save(path := tmp_path / "picture.png")
    url = "data:image/png;base64," + base64.b64encode(path.read_bytes()).decode()
    assert request({"type": "image_url", "image_url": {"url": url}}) == request({"type": "image", "image": path})
    for part in ({"type": "image_url", "image_url": {"url": path.as_uri()}}, {"type": "image", "image": str(path)}):
        with pytest.raises(SamebitsError, match="must be a base64 data URL"):
            request(part)
    for part in ({"type": "image"}, {"type": "audio"}, {"type": "text"}, {"type": "image", "image": url[:23]}, 3):
        with pytest.raises(SamebitsError):
            request(part)


def test_the_conversation_format():
    turns = zip(["user", "assistant", "user"], ["A?", "B.", "C?"], strict=True)
    assert model("phi").tokenizer.render_chat([{"role": role, "content": text} for role, text in turns]) == (
        "A chat between a curious user and an artificial intelligence assistant. The assistant gives helpful, "
        "detailed, and polite answers to the user's questions. USER: A? ASSISTANT: B.<|endoftext|>USER: C? ASSISTANT:"
    )


@cache
def tiktoken_pair():
    pieces = ["ab", "ba", "aba", "bab", "abab", " a", "aa", "aaa", "aaaa", "  ", "\n\n", "é", "'s", "12", " ab", "bbb"]
    ranks = write_tiktoken(path := scratch_folder() / "arcade100k.tiktoken", [piece.encode() for piece in pieces])
    specials = {"<|endoftext|>": len(ranks) + 1}
    return read_tiktoken(path), tiktoken.Encoding(
        "small", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens=specials
    )


@given(
    st.lists(st.sampled_from([*"aaabbb  \n\t'sS12é.日😀\xa0", "e\u0301", "<|endoftext|>"]), max_size=60).map("".join)
)
def test_tiktoken_files_give_tiktokens_ids(text):
    ours, theirs = tiktoken_pair()
    normal = unicodedata.normalize("NFC", text)
    assert ours.encode(text).ids == theirs.encode(normal, allowed_special="all")
    assert ours.decode(ours.encode(text).ids, skip_special_tokens=False) == normal
