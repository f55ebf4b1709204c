"""Published ImageNet weights, as a file of starting weights. Only the researcher downloads."""

from pathlib import Path

import safetensors.torch
from torch import Tensor

from wardsum.errors import WardsumError
from wardsum.files import write_durably
from wardsum.learning.hub import fetched
from wardsum.learning.models.vision import ImageNetModel

# The layers of timm's two kinds of block, in the order in which they run.
_SQUEEZE = "se.conv_reduce", "se.conv_expand"
_SEPARABLE = "conv_dw", "bn1", *_SQUEEZE, "conv_pw", "bn2"
_INVERTED = "conv_pw", "bn1", "conv_dw", "bn2", *_SQUEEZE, "conv_pwl", "bn3"


def save_pretrained(model: type[ImageNetModel], path: str | Path) -> Path:
    """Fetch the weights of all but the classifier, and save them for `starting_weights`.

    Args:
        model: `ws.models.EfficientNetB0`, `ws.models.MobileNetV2` or `ws.models.ResNet50`.
        path: The safetensors file to write. It is also what is returned.
    """
    repository, commit = model.checkpoint
    published, path = safetensors.torch.load_file(fetched(repository, commit)), Path(path)
    backbone = model((3, 224, 224), 1).backbone
    if repository.startswith("timm/"):
        weights = _from_timm(published, list(backbone.state_dict()))
    else:
        weights = {name: published[f"resnet.{name}"] for name in backbone.state_dict()}
    backbone.load_state_dict(weights)  # Checks every shape.
    try:
        write_durably(path, safetensors.torch.save(backbone.state_dict(prefix="backbone.")))
    except OSError as error:
        raise WardsumError(
            f"Cannot write {path}: {error.strerror}.", "Give a file in a folder that you can write."
        ) from None
    return path


def _from_timm(published: dict[str, Tensor], names: list[str]) -> dict[str, Tensor]:
    """The two libraries have the same layers in the same order, under other names."""
    blocks = {".".join(name.split(".")[:3]) for name in published if name.startswith("blocks.")}
    order = ["conv_stem", "bn1"]
    for block in sorted(blocks):
        layers = _INVERTED if f"{block}.bn3.weight" in published else _SEPARABLE
        order += [f"{block}.{layer}" for layer in layers if f"{block}.{layer}.weight" in published]
    parts = [name.rsplit(".", 1) for name in names]
    ours = dict.fromkeys(layer for layer, _ in parts)
    theirs = dict(zip(ours, [*order, "conv_head", "bn2"], strict=True))
    return {f"{layer}.{kind}": published[f"{theirs[layer]}.{kind}"] for layer, kind in parts}
