"""What encryption adds to a round of EfficientNet-B0 at 224 pixels, with 1,200 images a site.

One simulated round of three sites is timed under masks. Each carrier's share is the whole of its
work on that round's vector: every site's encoding, masks and loading, the adding, and the opening.
"""

import tempfile
import time
from functools import reduce
from pathlib import Path

import numpy as np

import wardsum as ws
from wardsum.crypto import ckks
from wardsum.crypto.carriers import Integers
from wardsum.crypto.fixed_point import signed, word_type
from wardsum.crypto.masks import StudyKey

SITES, IMAGES = 3, 1200


def carrying(carrier, stage):
    shape, grid = stage.shape, stage.fixed_point("", {})
    update = np.random.default_rng(0).normal(0, 0.01, shape.length)
    researcher, *sites = keys = [StudyKey() for _ in range(SITES + 1)]
    start, payloads = time.perf_counter(), []
    for site in sites:
        words = grid.encode(update, 1 / SITES).astype(word_type(shape.bits))
        site.mask(words, [key.public for key in keys if key is not site], b"")
        payloads.append(carrier.load(words & (2**shape.bits - 1), shape))
    words = carrier.unload(reduce(carrier.adder(shape).add, payloads), shape)
    researcher.mask(words, [site.public for site in sites], b"")
    mean = grid.decode(signed(words, shape.bits))
    seconds = time.perf_counter() - start
    assert np.abs(mean - update).max() <= grid.step
    return seconds


def run(options):
    images = np.random.default_rng(0).integers(0, 256, (SITES * IMAGES, 28, 28, 3), np.uint8)
    study = ws.Study(name="cost", dataset="images", label="label", model=ws.models.EfficientNetB0)
    with tempfile.TemporaryDirectory() as folder:
        np.savez(
            data := Path(folder, "images.npz"), images=images, labels=np.arange(len(images)) % 5
        )
        result = ws.simulate(study, data=data, rounds=1, holdout=0, encryption="masks").result
    stage = result.request.main_stage
    carriers = {"masks": Integers(), "ckks": ckks.PackedCkks(*ckks.generate_keys())}
    seconds = {name: carrying(carrier, stage) for name, carrier in carriers.items()}
    plain = result.summary()["seconds_per_round"] - seconds["masks"]
    return {
        "round_without_encryption": plain,
        "seconds": seconds,
        "added": {name: cost / plain for name, cost in seconds.items()},
    }
