"""A tiny random network that stands in for the public one, and scans for it to read."""

import hashlib

import numpy as np

from wardsum.learning.features.encoder import NETWORKS
from wardsum.learning.tensors import pack

WIDTH, HEADS, LAYERS = 12, 2, 8


def tiny_weights(seed=0):
    shapes = {"embeddings.patch_embeddings.projection": (WIDTH, 3, 14, 14), "layernorm": (WIDTH,)}
    plain = {
        "embeddings.cls_token": (1, 1, WIDTH),
        "embeddings.position_embeddings": (1, 10, WIDTH),
    }
    for block in (f"encoder.layer.{number}" for number in range(LAYERS)):
        for part in ("attention.query", "attention.key", "attention.value", "output.dense"):
            shapes[f"{block}.attention.{part}"] = WIDTH, WIDTH
        shapes |= {f"{block}.mlp.fc1": (4 * WIDTH, WIDTH), f"{block}.mlp.fc2": (WIDTH, 4 * WIDTH)}
        for number in (1, 2):
            shapes[f"{block}.norm{number}"] = (WIDTH,)
            plain[f"{block}.layer_scale{number}.lambda1"] = (WIDTH,)
    for layer, shape in shapes.items():
        plain |= {f"{layer}.weight": shape, f"{layer}.bias": shape[:1]}
    random = np.random.default_rng(seed)
    return {
        name: random.normal("norm" in name and "weight" in name, 0.2, shape).astype("f4")
        for name, shape in plain.items()
    }


def install_tiny_network(monkeypatch, folder):
    """Returns its file."""
    content = pack(tiny_weights())
    sizes = {"width": WIDTH, "heads": HEADS, "layers": LAYERS}
    tiny = NETWORKS["dinov2-small"].changed(sha256=hashlib.sha256(content).hexdigest(), **sizes)
    monkeypatch.setitem(NETWORKS, "dinov2-small", tiny)
    monkeypatch.setenv("WARDSUM_NETWORKS", str(folder))
    (path := folder / "dinov2-small.safetensors").write_bytes(content)
    return path


def scans(count, seed):
    """Images and their labels. The ill are brighter at the top."""
    labels = np.arange(count) % 2
    images = np.random.default_rng(seed).integers(0, 100, (count, 16, 20), np.uint8)
    images[labels == 1, :8] += 120
    return images, labels
