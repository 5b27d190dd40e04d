"""Small images that differ by a number."""

import io

import numpy as np
import PIL.Image


def pixels(number, shape=(6, 8, 3)):
    return np.random.default_rng(number).integers(0, 256, shape, np.uint8)


def picture(number):
    return PIL.Image.fromarray(pixels(number))


def encoded(number, format="png", **options):
    file = io.BytesIO()
    picture(number).save(file, format, **options)
    return file.getvalue()


def shown(image):
    """What a Pillow image, a file's bytes or one of our values shows, in a form that compares."""
    if not isinstance(image, PIL.Image.Image):
        image = PIL.Image.open(io.BytesIO(image if isinstance(image, bytes) else image["bytes"]))
    return image.mode, image.size, image.tobytes()
