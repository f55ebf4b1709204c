"""Finds out whether confined code can train on a GPU, by trying. The module is its own worker."""

from collections.abc import Mapping

from wardsum.errors import WardsumError
from wardsum.sandbox.client import Sandbox
from wardsum.sandbox.limits import Limits
from wardsum.text import visible

_LIMITS = Limits(seconds=120, memory_bytes=0, output_bytes=1024, gpu=True)


def working_gpu() -> str:
    """Its name."""
    with Sandbox(__name__) as sandbox:
        outcome = sandbox.run({}, _LIMITS)
    if outcome.output is None:
        cause = visible(outcome.log.strip().rpartition("\n")[2])
        raise WardsumError(
            f"The policy has `use_gpu = true`, but a trial run on a GPU failed: {cause}",
            "Install NVIDIA's driver and a CUDA build of torch, or set `use_gpu = false`.",
        )
    return outcome.output.decode()


def work(parts: Mapping[str, memoryview]) -> bytes:
    import torch

    layer = torch.nn.Conv2d(1, 1, 1).cuda()
    layer(torch.ones(1, 1, 1, 1).cuda()).backward()
    return torch.cuda.get_device_name().encode()
