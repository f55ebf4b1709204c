"""Where a model's starting weights come from. Crafted ones could draw rows out of honest code."""

from collections.abc import Iterable

from wardsum.learning.tensors import Tensors, digest_of

# With the digest of what `ws.models.save_pretrained` writes.
PUBLIC_CHECKPOINTS = {
    "microsoft/resnet-50": ("024915090d87667447defff319c0700bdadb52e6855aa26e71e6757ce898af9e"),
    "timm/efficientnet_b0.ra_in1k": (
        "9e82d7d25ccd23cfee22d74f1b2ea416c9891febaebe4742f2a1318e889400e6"
    ),
    "timm/mobilenetv2_100.ra_in1k": (
        "f39ae5fa81335ee12f63cc6a74dd78ab4d3e669fbb3a5e1782949e0f79e35a7e"
    ),
}


def public_checkpoint(supplied: Iterable[str], weights: Tensors) -> str | None:
    """The name of the checkpoint whose tensors these are, if it is a known one."""
    digest = digest_of({name: weights[name] for name in supplied}).hex()
    return next((name for name, known in PUBLIC_CHECKPOINTS.items() if known == digest), None)
