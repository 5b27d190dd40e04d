"""Usage: resized_images.py OUT FOLDER SIDE. The resized pictures' pixels, end to end, in a file for each class."""

import io
import sys
from pathlib import Path

import xxhash
from bare import Synced, on_two
from PIL import Image

out, photos, side = Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3])


def write(folder):
    with Synced(out / f"{folder.name}.bin") as file:
        for path in sorted(folder.glob("*.jpg")):
            xxhash.xxh3_128_digest(content := path.read_bytes())
            file.write(Image.open(io.BytesIO(content)).resize((side, side)).tobytes())


if __name__ == "__main__":
    out.mkdir()
    on_two(write, sorted(photos.iterdir()))
