"""From a request's bytes to the picture that the model sees, and the limits on the way."""

import base64
import struct
import textwrap
import zlib
from urllib.parse import quote

import numpy as np
import pytest
from PIL import Image, ImageFile

from core.errors import InvalidRequestError
from core.frontend.assets import Assets
from core.frontend.images.decoding import decode
from core.plugins.configuration import configure
from tests.images.checkpoints import checkpoint
from tests.images.pictures import as_base64, as_file, data_url, noise, said, url_part

PICTURE = noise(12, 8)
PIXELS = np.asarray(PICTURE)
ORIENTATION = 0x0112


def seen(source):
    return np.asarray(decode(source, max_pixels=10_000))


def tiles(server, *parts):
    (prompt,) = server.llm.render_chat([said(*parts)])
    return [image.tiles for image in prompt.images]


@pytest.mark.parametrize(
    ("kind", "options"), [("PNG", {}), ("BMP", {}), ("TIFF", {}), ("WEBP", {"lossless": True})]
)
def test_a_lossless_format(kind, options):
    assert np.array_equal(seen(as_file(PICTURE, kind, **options)), PIXELS)


@pytest.mark.parametrize(
    ("kind", "mode"),
    [("JPEG", "RGB"), ("JPEG", "CMYK"), ("GIF", "P"), ("AVIF", "RGB"), ("PNG", "P")],
)
def test_a_lossy_format_or_another_colour_model(kind, mode):
    orange = Image.new("RGB", (16, 16), (255, 102, 0)).convert(mode)
    assert np.abs(seen(as_file(orange, kind)) - np.array([255, 102, 0])).max() <= 3


def test_grey_of_eight_or_sixteen_bits():
    for grey in (np.full((4, 4), 90, np.uint8), np.full((4, 4), 90 * 257, np.uint16)):
        assert (seen(as_file(Image.fromarray(grey))) == 90).all()


@pytest.mark.parametrize("kind", ["GIF", "WEBP", "MPO"])
def test_of_several_frames_the_first_is_taken(kind):
    white, black = (Image.new("RGB", (8, 8), colour) for colour in ("white", "black"))
    assert seen(as_file(white, kind, save_all=True, append_images=[black])).min() > 250


UPRIGHT = {  # by EXIF's orientation: how to turn the stored pixels
    1: PIXELS,
    2: PIXELS[:, ::-1],
    3: PIXELS[::-1, ::-1],
    4: PIXELS[::-1],
    5: PIXELS.transpose(1, 0, 2),
    6: np.rot90(PIXELS, -1),
    7: PIXELS[::-1, ::-1].transpose(1, 0, 2),
    8: np.rot90(PIXELS),
}


@pytest.mark.parametrize("orientation", UPRIGHT)
def test_exif_rotation(orientation):
    (exif := Image.Exif())[ORIENTATION] = orientation
    for kind in ("PNG", "TIFF"):
        assert np.array_equal(seen(as_file(PICTURE, kind, exif=exif)), UPRIGHT[orientation])
    assert seen(as_file(PICTURE, "JPEG", exif=exif)).shape == UPRIGHT[orientation].shape


def test_a_callers_image_is_turned_but_not_changed():
    picture = PICTURE.copy()
    picture.getexif()[ORIENTATION] = 6
    assert np.array_equal(seen(picture), UPRIGHT[6])
    assert np.array_equal(np.asarray(picture), PIXELS)


def test_damaged_metadata_spoils_nothing():
    assert np.array_equal(seen(as_file(PICTURE, exif=b"Exif\0\0nonsense")), PIXELS)


def test_what_is_transparent_is_white():
    black_ink = np.array([[[0, 0, 0, 0], [0, 0, 0, 255], [0, 0, 0, 128]]], np.uint8)
    for mode in ("RGBA", "LA"):
        drawing = as_file(Image.fromarray(black_ink).convert(mode))
        assert seen(drawing)[0, :, 0].tolist() == [255, 0, 127]
    for kind, mode, key in (("GIF", "P", 0), ("PNG", "P", 0), ("PNG", "RGB", (0, 0, 0))):
        assert seen(as_file(Image.new(mode, (2, 2)), kind, transparency=key)).min() == 255


@pytest.mark.parametrize("name", ["qwen3.5", "gemma3", "gemma4-moe", "idefics3"])
def test_a_picture_with_a_side_like_its_colours_keeps_them(front_end, name):
    for size in ((1, 1), (3, 3), (3, 40), (40, 3), (150, 1)):
        ((tile, *_),) = tiles(front_end(name), Image.new("RGB", size, (200, 100, 0)))
        colours = np.frombuffer(tile.pixels, np.uint8).reshape(tile.shape).swapaxes(0, 1)
        assert [np.unique(each).tolist() for each in colours] == [[200], [100], [0]]


ENCODED = as_base64(PICTURE)


@pytest.mark.parametrize(
    "url",
    [
        f"data:image/jpeg;base64,{ENCODED}",
        f" DATA:image/png;charset=utf-8;BASE64,{ENCODED}\n",
        "data:;base64," + "\r\n".join(textwrap.wrap(ENCODED, 76)),
        f"data:image/png;base64,{quote(ENCODED, safe='')}",
        "data:image/png;base64," + base64.urlsafe_b64encode(as_file(PICTURE)).decode().rstrip("="),
        data_url(as_file(PICTURE, "BMP")),
    ],
    ids=["wrong type", "loose", "wrapped", "quoted", "url-safe", "another file"],
)
def test_a_data_url_as_clients_write_it(front_end, url):
    assert tiles(front_end(), url_part(url)) == tiles(front_end(), PICTURE)


def claiming(width, height):
    """A small PNG whose header says that it has this size."""
    file = as_file(PICTURE)
    header = b"IHDR" + struct.pack(">II", width, height) + file[24:29]
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


@pytest.mark.parametrize(
    ("part", "message"),
    [
        (url_part("data:image/png,abc"), "Image 2 is not in base64"),
        (url_part("data:image/png;base64,@é@@"), "Image 2 is not valid base64"),
        (url_part(""), "Image 2 is at a URL that is not http or https"),
        (url_part(ENCODED), "Image 2 is at a URL that is not http or https"),
        (url_part(["a"]), "Image 2 should be a URL"),
        ({"type": "image_url", "image_url": {}}, "An image has no URL"),
        (b"", "Image 2 is in none of the formats PNG, JPEG"),
        (b"<svg xmlns='http://www.w3.org/2000/svg'/>", "none of the formats"),
        (as_file(PICTURE, "EPS"), "none of the formats"),
        (as_file(PICTURE)[:150], "Image 2 cannot be decoded: .*truncated"),
        (claiming(70_000, 1), "is 70000 by 1. A side is 1 to 65535"),
        (noise(1, 300), "Image 2 does not suit the model: .*aspect ratio"),
        ({"type": "input_audio"}, "Only text and images are supported"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_is_refused_by_its_number(front_end, part, message):
    with pytest.raises(InvalidRequestError, match=message):
        tiles(front_end(), PICTURE, part)


@pytest.mark.parametrize(
    ("flags", "parts", "message"),
    [
        ({"limit_mm_per_prompt": '{"image": 2}'}, [PICTURE] * 3, "3 images, and .* allows 2"),
        ({"max_image_bytes": 300}, [PICTURE], "more bytes than --max-image-bytes, 300"),
        ({"max_image_pixels": 95}, [PICTURE], "more pixels than --max-image-pixels, 95"),
        ({}, [claiming(10_000, 10_000)], "more pixels than --max-image-pixels"),
        ({}, [claiming(60_000, 60_000)], "more pixels than --max-image-pixels"),
    ],
    ids=["count", "bytes", "pixels", "a large header", "a huge header"],
)
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_limits_are_checked_before_decoding(front_end, monkeypatch, flags, parts, message):
    server, message_parts, decoded = front_end(**flags), said(*parts)["content"], []
    monkeypatch.setattr(ImageFile.ImageFile, "load", decoded.append)
    with pytest.raises(InvalidRequestError, match=message):
        tiles(server, *message_parts)
    assert not decoded


def test_an_image_at_every_limit_is_taken(front_end):
    limits = {"max_image_bytes": len(as_file(PICTURE)), "max_image_pixels": 96}
    assert (
        len(tiles(front_end(limit_mm_per_prompt='{"image": 2}', **limits), PICTURE, PICTURE)) == 2
    )


def test_a_file_that_comes_again_is_decoded_once_while_there_is_room(front_end, monkeypatch):
    server, calls = front_end("gemma3", max_image_pixels=5000), []
    monkeypatch.setattr("core.frontend.images.loader._CACHE_BYTES", 2 * 32 * 32 * 3)
    monkeypatch.setattr(
        "core.frontend.images.decoding.decode", lambda *given: calls.append(1) or decode(*given)
    )
    for seeds, count in (([0, 1, 0, 1], 2), ([2, 1], 3), ([0], 4)):
        tiles(server, *(noise(seed=seed) for seed in seeds))
        assert len(calls) == count


@pytest.mark.parametrize(
    ("flags", "tokens"),
    [
        ({"platform": "reference"}, 9),
        ({"platform": "reference", "mm_processor_kwargs": {"max_pixels": 1024}}, 16),
        ({"emulate": "sm_90"}, 36),
    ],
    ids=["a CPU", "a CPU with max_pixels", "a GPU"],
)
def test_a_cpu_scales_large_images_down_by_default(monkeypatch, caplog, flags, tokens):
    monkeypatch.setattr("core.loading.vision._MAX_CPU_PIXELS", 576)  # a token has 8 x 8
    settings, registry = configure(model=checkpoint("qwen3.5").folder, **flags)
    with caplog.at_level("INFO", "core"):
        (image,) = Assets.load(settings, registry).images.load([noise(96, 96)], "prompt")
    assert image.tokens == tokens
    assert ("scaled down to at most 576 pixels" in caplog.text) == (tokens == 9)
