"""Public weights from the Hugging Face Hub. Every address is written in Wardsum's own source."""

from importlib import import_module
from pathlib import Path
from types import ModuleType

from wardsum.errors import WardsumError


def import_extra(module: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError:
        raise WardsumError(
            "Probe, EfficientNetB0, MobileNetV2 and ResNet50 need the `vision` extra.",
            "Install it at every site and for the researcher: pip install '.[vision]'.",
        ) from None


def fetched(repository: str, commit: str) -> Path:
    """Its file of weights. One that the Hub's client has cached needs no connection."""
    hub = import_extra("huggingface_hub")
    try:
        return Path(hub.hf_hub_download(repository, "model.safetensors", revision=commit))
    except OSError as error:
        raise WardsumError(
            f"Cannot fetch {repository} from the Hugging Face Hub: {error}",
            "Check the connection, or set HF_ENDPOINT to a mirror.",
        ) from None
