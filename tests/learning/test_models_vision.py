import copy
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from wardsum.errors import WardsumError
from wardsum.learning import models
from wardsum.learning.training import Data, Round, fit

hub = pytest.importorskip("huggingface_hub")

# Published parameter counts, with ImageNet's 1,000 classes.
SIZES = {
    models.EfficientNetB0: 5_288_548,
    models.MobileNetV2: 3_504_872,
    models.ResNet50: 25_557_032,
}


@pytest.mark.parametrize("build", SIZES)
def test_it_has_the_published_size_and_five_stages_hold_all_but_the_classifier(build):
    model = build((3, 28, 28), 1000, frozen=5)
    assert sum(parameter.numel() for parameter in model.parameters()) == SIZES[build]
    assert not any(parameter.requires_grad for parameter in model.backbone.parameters())
    assert all(tensor.isfinite().all() for tensor in model.state_dict().values())


@pytest.mark.parametrize("build", SIZES)
def test_frozen_stages_and_their_statistics_do_not_change(build):
    torch.manual_seed(0)
    model = build((1, 9, 9), 2, size=33, frozen=4)
    before = copy.deepcopy(model.state_dict())
    data = Data(torch.rand(3, 1, 9, 9), torch.tensor([0, 1, 1]), ("a", "b"), torch.ones(2), None)
    fit(model.train(), data, Round(1, 1), batch_size=2)  # The last batch is a lone grey image.
    after = model.state_dict()
    changed = {n.rpartition(".")[0] for n in after if not torch.equal(after[n], before[n])}
    trained = {n.rpartition(".")[0] for n, p in model.named_parameters() if p.requires_grad}
    assert changed <= trained
    assert {n.rpartition(".")[0] for n in after if n.endswith("running_mean")} & trained <= changed
    assert "classifier.1" in changed


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, models.ResNet50.library, None)
    with pytest.raises(WardsumError, match=r"\.\[vision\]"):
        models.ResNet50((3, 28, 28), 2)


def timm_mobilenet_layers():
    yield from ("conv_stem", "bn1")
    yield from (f"blocks.0.0.{layer}" for layer in ("conv_dw", "bn1", "conv_pw", "bn2"))
    for stage, blocks in enumerate([2, 3, 4, 3, 3, 1], 1):
        for block in range(blocks):
            for layer in ("conv_pw", "bn1", "conv_dw", "bn2", "conv_pwl", "bn3"):
                yield f"blocks.{stage}.{block}.{layer}"
    yield from ("conv_head", "bn2")


def test_a_checkpoint_in_timms_names_becomes_starting_weights(tmp_path, monkeypatch):
    model = models.MobileNetV2((3, 28, 28), 2)
    layers = [layer for layer in model.backbone.modules() if hasattr(layer, "weight")]
    published = {
        f"{name}.{kind}": tensor.random_(100)
        for name, layer in zip(timm_mobilenet_layers(), layers, strict=True)
        for kind, tensor in layer.state_dict().items()
    }
    save_file(published, tmp_path / "published")
    monkeypatch.setattr(hub, "hf_hub_download", lambda *_, **__: tmp_path / "published")
    saved = load_file(models.save_pretrained(models.MobileNetV2, tmp_path / "start"))
    torch.testing.assert_close(saved, dict(model.backbone.state_dict(prefix="backbone.")))
    with pytest.raises(WardsumError, match="Cannot write"):
        models.save_pretrained(models.MobileNetV2, tmp_path / "absent" / "start")


def test_being_offline_is_explained(tmp_path, monkeypatch):
    monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(hub.constants, "HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(WardsumError, match="Cannot fetch microsoft/resnet-50"):
        models.save_pretrained(models.ResNet50, tmp_path / "start")
