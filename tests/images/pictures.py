"""Pictures for the tests, and the forms in which a request holds them."""

import base64
import io

import numpy as np
from PIL import Image


def noise(width=40, height=30, seed=0):
    shape = (height, width, 3)
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, shape, np.uint8))


def as_file(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def as_base64(image):
    return base64.b64encode(image if isinstance(image, bytes) else as_file(image)).decode()


def data_url(image):
    return f"data:image/png;base64,{as_base64(image)}"


def url_part(url):
    return {"type": "image_url", "image_url": {"url": url}}


def said(*parts, role="user"):
    """A message in OpenAI's chat format, of texts, pictures and ready-made parts."""

    def as_part(part):
        if isinstance(part, str):
            return {"type": "text", "text": part}
        return part if isinstance(part, dict) else url_part(data_url(part))

    return {"role": role, "content": [*map(as_part, parts)]}
