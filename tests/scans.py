"""Volumes on disk, as scanners and converters write them."""

import nibabel
import numpy as np
from pydicom import Dataset, uid

LEFT, BACK, HEAD = np.eye(3)


def item(**tags):
    data = Dataset()
    data.update(tags)
    return data


def ct_image(hounsfield, **tags):
    data = item(SOPClassUID=uid.CTImageStorage, Modality="CT", PatientName="Nordmann")
    data.set_pixel_data((hounsfield + 1024).astype(np.uint16, order="C"), "MONOCHROME2", 16)
    data.update(
        {"RescaleSlope": 1, "RescaleIntercept": -1024, "WindowCenter": 40, "WindowWidth": 80}
    )
    data.update(tags)
    return data


def save_series(
    folder, slices, patient="1", steps=(2.5 * HEAD, 0.5 * BACK, 0.8 * LEFT), series=None, **tags
):
    """`steps` lead to the next slice, row and column. The names are in no order of place."""
    folder.mkdir(parents=True, exist_ok=True)
    onward, down, across = steps
    spacing = [np.linalg.norm(down), np.linalg.norm(across)]
    series = series or uid.generate_uid()
    for number, place in enumerate(np.random.default_rng(0).permutation(len(slices))):
        data = ct_image(slices[place], PatientID=patient, SeriesInstanceUID=series)
        data.InstanceNumber, data.SliceThickness = number, 9
        data.PixelSpacing = np.round(spacing, 6).tolist()
        data.ImagePositionPatient = (place * onward + (-90, 20, 300)).round(4).tolist()
        data.ImageOrientationPatient = (
            np.r_[across / spacing[1], down / spacing[0]].round(6).tolist()
        )
        data.update(tags)
        data.save_as(folder / f"{series[-6:]}-{number}.dcm", enforce_file_format=True)
    return folder


def nifti_of(slices, steps=(2.5 * HEAD, 0.5 * BACK, 0.8 * LEFT)):
    """The voxels of `save_series`, at the same places."""
    affine = np.eye(4)
    affine[:3] = np.transpose([*steps, (-90, 20, 300)]) * [[-1], [-1], [1]]
    return nibabel.Nifti1Image(slices, affine)


def save_nifti(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nifti_of(image) if isinstance(image, np.ndarray) else image, path)
    return path
