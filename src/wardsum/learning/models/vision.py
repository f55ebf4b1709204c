"""Paper 3's ImageNet networks, from Hugging Face Transformers (the `vision` extra)."""

from abc import ABC, abstractmethod
from types import ModuleType
from typing import ClassVar, Self

import torch
from torch import Tensor, nn

from wardsum.errors import WardsumError
from wardsum.learning import imaging
from wardsum.learning.hub import import_extra
from wardsum.learning.models.inputs import Inputs, image_shape

# The networks shrink an image 32-fold, and BatchNorm needs more than one value of a lone image.
_SMALLEST_SIZE = 33


class ImageNetModel(nn.Module, ABC):
    """A network of five stages, each ending at half the resolution of the last, and a classifier.

    The first `frozen` stages never change: 0 trains everything, and 5 only the classifier.
    """

    learning_rate = 0.01
    momentum = 0.9
    batch_size = 32
    epochs = 1
    anneal = True

    library: ClassVar[str]
    # The repository on the Hugging Face Hub, and the commit.
    checkpoint: ClassVar[tuple[str, str]]
    features: ClassVar[int]

    def __init__(
        self, inputs: Inputs, classes: int, size: int = 224, frozen: int = 0, dropout: float = 0.2
    ) -> None:
        super().__init__()
        name, (channels, _, _) = type(self).__name__, image_shape(inputs, self)
        if channels not in (1, 3):
            raise WardsumError(
                f"{name} cannot take {channels} channels.", "Use grey or RGB images."
            )
        if size < _SMALLEST_SIZE:
            raise WardsumError(
                f"{name} cannot work at size {size}.", f"Use {_SMALLEST_SIZE} or more."
            )
        if not 0 <= frozen <= 5:
            raise WardsumError(f"{name} cannot freeze {frozen} stages.", "Use 0 to 5.")
        self.size = size
        # The library's starting weights suit only checkpoints, so it is spared drawing them.
        with torch.device("meta"):
            self.backbone, stages = self._build(import_extra(self.library))
        self.backbone.to_empty(device="cpu")
        for layer in self.backbone.modules():
            if isinstance(layer, nn.Conv2d | nn.BatchNorm2d):
                layer.reset_parameters()
            if isinstance(layer, nn.BatchNorm2d):
                # Torch's defaults, as in the checkpoints. The library has TensorFlow's in places.
                layer.eps, layer.momentum = 1e-5, 0.1
        self.classifier = nn.Sequential(nn.Dropout(dropout), nn.Linear(self.features, classes))
        self._frozen = [part for stage in stages[:frozen] for part in stage]
        for part in self._frozen:
            part.requires_grad_(False)
        self.train()

    @abstractmethod
    def _build(self, library: ModuleType) -> tuple[nn.Module, list[list[nn.Module]]]:
        """The network without a classifier, and its parts by stage."""

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        # Otherwise their BatchNorm statistics would still move.
        for part in self._frozen:
            part.eval()
        return self

    def augment(self, x: Tensor) -> Tensor:
        return imaging.augment(imaging.resize(x, self.size))

    def forward(self, x: Tensor) -> Tensor:
        x = imaging.as_imagenet(imaging.resize(x, self.size))
        maps = self.backbone(x.contiguous(memory_format=torch.channels_last)).last_hidden_state
        logits: Tensor = self.classifier(maps.mean((2, 3)))
        return logits


class EfficientNetB0(ImageNetModel):
    """EfficientNet-B0, for grey or RGB images. It needs the `vision` extra.

    It starts at random unless the study has `starting_weights`, as from `save_pretrained`.

    Args:
        inputs: An image's channels, height and width. The study gives them.
        classes: The number of outputs, which the study also gives.
        size: The side to which images are resized, at least 33.
        frozen: How many of the five stages never change. With 5, only the classifier is trained.
        dropout: The share of features that the classifier drops in training.
    """

    library = "transformers.models.efficientnet.modeling_efficientnet"
    checkpoint = "timm/efficientnet_b0.ra_in1k", "1b5383e5f79cc0f7fc067e372f8f26a5fa73f26a"
    features = 1280

    def _build(self, library: ModuleType) -> tuple[nn.Module, list[list[nn.Module]]]:
        # The checkpoint pads evenly on all sides, here and in the stem.
        config = library.EfficientNetConfig(
            width_coefficient=1.0,
            depth_coefficient=1.0,
            hidden_dim=self.features,
            depthwise_padding=list(range(16)),
        )
        network = library.EfficientNetModel(config)
        network.embeddings.padding = nn.ZeroPad2d(1)
        blocks, top = (
            list(network.encoder.blocks),
            [network.encoder.top_conv, network.encoder.top_bn],
        )
        first = [network.embeddings, blocks[0]]
        return network, [first, blocks[1:3], blocks[3:5], blocks[5:11], blocks[11:] + top]


class MobileNetV2(ImageNetModel):
    """MobileNetV2, for grey or RGB images. It needs the `vision` extra.

    It starts at random unless the study has `starting_weights`, as from `save_pretrained`.

    Args:
        inputs: An image's channels, height and width. The study gives them.
        classes: The number of outputs, which the study also gives.
        size: The side to which images are resized, at least 33.
        frozen: How many of the five stages never change. With 5, only the classifier is trained.
        dropout: The share of features that the classifier drops in training.
    """

    library = "transformers.models.mobilenet_v2.modeling_mobilenet_v2"
    checkpoint = "timm/mobilenetv2_100.ra_in1k", "5afa12513b048c79b9147a5d210e9bdc50035481"
    features = 1280

    def _build(self, library: ModuleType) -> tuple[nn.Module, list[list[nn.Module]]]:
        network = library.MobileNetV2Model(library.MobileNetV2Config(tf_padding=False))
        blocks = [*network.layer, network.conv_1x1]
        return network, [[network.conv_stem], blocks[:2], blocks[2:5], blocks[5:12], blocks[12:]]


class ResNet50(ImageNetModel):
    """ResNet-50, for grey or RGB images. It needs the `vision` extra.

    It starts at random unless the study has `starting_weights`, as from `save_pretrained`.

    Args:
        inputs: An image's channels, height and width. The study gives them.
        classes: The number of outputs, which the study also gives.
        size: The side to which images are resized, at least 33.
        frozen: How many of the five stages never change. With 5, only the classifier is trained.
        dropout: The share of features that the classifier drops in training.
    """

    library = "transformers.models.resnet.modeling_resnet"
    checkpoint = "microsoft/resnet-50", "34c2154c194f829b11125337b98c8f5f9965ff19"
    features = 2048

    def _build(self, library: ModuleType) -> tuple[nn.Module, list[list[nn.Module]]]:
        network = library.ResNetModel(library.ResNetConfig())
        return network, [[part] for part in (network.embedder, *network.encoder.stages)]
