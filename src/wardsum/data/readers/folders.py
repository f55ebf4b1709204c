"""What the folders around images say: the test split, the class and the patient."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

SPLIT = r"(?i)^(train(ing)?|val(id(ation)?)?|test(ing)?)([ _-]?(set|data|images))?$"
_NAMES_A_PATIENT = re.compile(
    r"(?i)^(patient|subject|participant|person)[\W_]+\w"
    r"|(^|[\W_])(patient|pat|pt|subject|subj|sub|participant|person|case|mrn|id|p)[\W_]*\d"
    r"|\d{4}|0\d\d|\w\^\w"  # a long or padded number, or a name as DICOM writes it
)
_ASK = "Name the folder that holds one folder for each class, or give a labels file."


@dataclass(frozen=True)
class Folders:
    """For each image. A class is never taken from a folder that may be named after a patient."""

    classes: list[str] | None = None
    patients: list[str] | None = None
    note: str = ""
    classes_are_sure: bool = False  # they hold patients' folders, so they name no patient


def held_out(names: Sequence[Path]) -> NDArray[np.bool_] | None:
    splits = ([part for part in name.parts[:-1] if re.match(SPLIT, part)] for name in names)
    tests = np.array([any(part.lower().startswith("test") for part in own) for own in splits])
    return tests if tests.any() else None


def read_folders(names: Sequence[Path], owners: Sequence[str], *, drafting: bool) -> Folders:
    """`owners` are DICOM's patient ids. A schema's levels check a guess; a draft publishes it."""
    paths = _telling_folders(names)
    outer, inner = ([path[depth] if path[depth:] else "" for path in paths] for depth in (0, 1))
    if not any(outer):
        return Folders()
    if _named_as_patients(outer) or (drafting and _one_patient_each(outer, owners)):
        patients = _patients(outer, names, owners)
        if any(inner) and not _named_as_patients(inner):
            return Folders(inner, patients, "The folders are read as patient/class.")
        return Folders(None, patients, f"Each folder is of one patient, so it is no label. {_ASK}")
    if not any(inner):
        return Folders(outer)
    sure = _named_as_patients(inner) or bool(_one_patient_each(inner, owners))
    # Patients' folders differ from class to class, as classes do not from hospital to hospital.
    differ = 2 * len(set(inner)) > len(set(zip(outer, inner, strict=True))) and len(set(outer)) > 1
    if sure or (differ and _one_patient_each(inner, owners) is None):
        patients = _patients(inner, names, owners)
        return Folders(outer, patients, "The folders are read as class/patient.", sure)
    if drafting:
        return Folders(note=f"It is unclear which of the nested folders are classes. {_ASK}")
    return Folders([path[-1] if path else "" for path in paths])


def _telling_folders(names: Sequence[Path]) -> list[list[str]]:
    """Without splits, the folders around them, and a level such as `images` that all share."""
    paths = [list(name.parts[:-1]) for name in names]
    splits = [next((i for i, part in enumerate(p) if re.match(SPLIT, part)), 0) for p in paths]
    if len({tuple(path[:at]) for path, at in zip(paths, splits, strict=True)}) == 1 and all(
        len(path) > at + 1 for path, at in zip(paths, splits, strict=True)
    ):
        paths = [path[splits[0] :] for path in paths]
    paths = [[part for part in path if not re.match(SPLIT, part)] for path in paths]
    several = len({tuple(path[:1]) for path in paths}) > 1
    while several and all(path[1:] for path in paths) and len({path[1] for path in paths}) == 1:
        paths = [path[:1] + path[2:] for path in paths]
    return paths


def _named_as_patients(folders: Sequence[str]) -> bool:
    distinct = set(folders) - {""}
    return 2 * sum(bool(_NAMES_A_PATIENT.search(name)) for name in distinct) > len(distinct)


def _one_patient_each(folders: Sequence[str], owners: Sequence[str]) -> bool | None:
    """None if the headers cannot tell: anonymisers leave the id out, or give all the same."""
    if not all(owners) or len(set(owners)) == 1:
        return None
    return len(set(zip(folders, owners, strict=True))) == len(set(folders))


def _patients(folders: Sequence[str], names: Sequence[Path], owners: Sequence[str]) -> list[str]:
    """An image outside any patient's folder is a patient of its own."""
    patients = [folder or name.as_posix() for folder, name in zip(folders, names, strict=True)]
    # A folder may be a name or one visit. Opt-outs and later exports go by the hospital's own id.
    return list(owners) if _one_patient_each(patients, owners) else patients
