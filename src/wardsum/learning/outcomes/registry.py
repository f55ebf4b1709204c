"""Every kind of outcome. A label is of the first kind that takes it."""

from typing import Annotated

from pydantic import BeforeValidator, SerializeAsAny

from wardsum.learning.outcomes.outcome import Outcome
from wardsum.registry import Registry

OUTCOMES = Registry[Outcome](
    "wardsum.learning.outcomes",
    {
        "classes": "classes:Classes",
        "number": "number:Number",
        "labels": "labels:Labels",
        "time-to-event": "survival:TimeUntil",
        "mask": "masks:Masked",
    },
)

AnyOutcome = Annotated[SerializeAsAny[Outcome], BeforeValidator(OUTCOMES.parse)]
