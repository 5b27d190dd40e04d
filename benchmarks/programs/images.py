"""Usage: images.py shardwright|litdata OUT FOLDER [SIDE]. JPEG files with their classes, resized if SIDE is given."""

import importlib
import sys
from functools import partial
from pathlib import Path

from PIL import Image


def load(path, side):
    image = Image.open(path)
    return {"image": image.resize((side, side)) if side else image, "class": int(Path(path).parent.name)}


if __name__ == "__main__":
    who, out, folder, *side = sys.argv[1:]
    paths = sorted(map(str, Path(folder).glob("*/*.jpg")))
    function = partial(load, side=int(*side))
    importlib.import_module(who).optimize(function, paths, out, chunk_bytes="64MB", num_workers=2)
