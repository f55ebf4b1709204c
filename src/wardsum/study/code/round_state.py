"""`round.state` as bytes, which a site stores and only the sandbox reads."""

import json
from typing import Any

import numpy as np
import safetensors.torch
import torch

from wardsum.errors import WardsumError

_REMEDY = "Keep in it tensors, arrays, numbers and text, or lists and dicts of them."


def to_bytes(state: dict[Any, Any], limit: int) -> bytes:
    """An empty state takes no bytes."""
    tensors: dict[str, torch.Tensor] = {}

    def described(value: Any) -> list[Any]:
        if isinstance(value, np.generic):
            value = value.item()
        if value is None or type(value) in (bool, int, float, str):
            return ["plain", value]
        if isinstance(value, dict):
            return ["dict", [[described(key), described(item)] for key, item in value.items()]]
        if type(value) in (list, tuple):
            return [type(value).__name__, list(map(described, value))]
        is_array = isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
        if not (is_array or isinstance(value, torch.Tensor)):
            raise WardsumError(f"round.state cannot keep a {type(value).__name__}.", _REMEDY)
        tensor = torch.from_numpy(value.copy()) if is_array else value.detach().cpu()
        name = str(len(tensors))
        tensors[name] = tensor.clone(memory_format=torch.contiguous_format)
        return ["array" if is_array else "tensor", name]

    if not state:
        return b""
    content = json.dumps(described(state)).encode() + b"\n" + safetensors.torch.save(tensors)
    if len(content) > limit:
        raise WardsumError(
            f"round.state takes {len(content):,} bytes, and this model may keep {limit:,}.",
            "Keep less, or keep it in a smaller type.",
        )
    return content


def from_bytes(content: bytes, device: torch.device) -> dict[Any, Any]:
    if not content:
        return {}
    description, _, packed = content.partition(b"\n")
    tensors = safetensors.torch.load(packed)

    def restored(kind: str, value: Any) -> Any:
        match kind:
            case "dict":
                return {restored(*key): restored(*item) for key, item in value}
            case "list" | "tuple":
                items = [restored(*item) for item in value]
                return items if kind == "list" else tuple(items)
            case "tensor":
                return tensors[value].to(device)
            case "array":
                return tensors[value].numpy()
        return value

    state: dict[Any, Any] = restored(*json.loads(description))
    return state
