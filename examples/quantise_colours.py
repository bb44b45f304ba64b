"""Reduces a picture to a few colours with k-means, and saves the result. Needs Pillow.

python examples/quantise_colours.py photo.jpg poster.png --colours 16
"""

import argparse
import time

import numpy as np
from PIL import Image, ImageOps

from shapefuse.kmeans import KMeans


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("picture")
    parser.add_argument("output", help="a PNG file keeps the colours exactly")
    parser.add_argument("--colours", type=int, default=16)
    parser.add_argument("--device", default="cpu", help="cpu or cuda")
    options = parser.parse_args()

    try:
        picture = np.asarray(ImageOps.exif_transpose(Image.open(options.picture)).convert("RGB"))
        pixels = picture.reshape(-1, 3).astype(np.float32)
        began = time.perf_counter()
        model = KMeans(options.colours, random_state=0, device=options.device).fit(pixels)
        seconds = time.perf_counter() - began
        palette = model.cluster_centers_.round().astype(np.uint8)
        Image.fromarray(palette[model.labels_].reshape(picture.shape)).save(options.output)
    except (OSError, ValueError, RuntimeError) as error:
        parser.exit(1, f"{parser.prog}: {error}\n")

    error_in_levels = (model.inertia_ / pixels.size) ** 0.5
    print(f"{len(pixels):,} pixels, {model.n_iter_} iterations, {seconds:.2f} s")
    print(f"Saved {options.output}: the root mean square error is {error_in_levels:.1f} of 255")


if __name__ == "__main__":
    main()
