"""What makes a sum checkable, and for some stages unreadable, by all but the cohort's sites."""

from collections.abc import Collection

from wardsum.crypto.cohort import CohortSecret, tag_from_limbs, tag_to_limbs
from wardsum.crypto.fixed_point import Words, signed
from wardsum.datasite.release.refusals import Refused
from wardsum.learning.tensors import Integers
from wardsum.study.stages import Stage


def tag_and_hide(words: Words, stage: Stage, secret: CohortSecret, site: str, call: bytes) -> None:
    """In place, before any mask. `call` is the call's hash."""
    own, limbs = signed(words, stage.shape.bits), []
    for label, place in _tagged(stage).items():
        tag = secret.tag(own[place], label, [site], call, stage.shape.bits)
        limbs += tag_to_limbs(tag, stage.tag_limb_bits)
    words[stage.headcount + 1 :] = limbs
    if stage.hidden:
        secret.hide(words[: stage.size], site, call)


def verified_sums(
    words: Words, stage: Stage, secret: CohortSecret, sites: Collection[str], call: bytes
) -> Integers:
    """The true sum of the sites' answers to that call, or `Refused`."""
    if stage.hidden:
        secret.reveal(words[: stage.size], sites, call)
    sums = signed(words, stage.shape.bits)
    limbs = words[stage.headcount + 1 :].reshape(2, -1).tolist()
    for (label, place), tag in zip(_tagged(stage).items(), limbs, strict=True):
        expected = secret.tag(sums[place], label, sites, call, stage.shape.bits)
        if tag_from_limbs(tag, stage.tag_limb_bits) != expected:
            raise Refused("The call carries a sum that the cohort did not release.")
        # A site that left a range has spoilt the values, and nothing is made of them.
        if stage.has_ranges and sums[stage.flags].any():
            break
    return sums


def _tagged(stage: Stage) -> dict[str, slice]:
    return {"flags": slice(stage.size, stage.headcount + 1), "values": slice(stage.size)}
