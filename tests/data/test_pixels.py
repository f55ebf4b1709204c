import itertools
from pathlib import Path

import imagecodecs
import nibabel
import numpy as np
import pytest
from PIL import Image
from pydicom import Dataset, encaps, uid
from pydicom.data import get_testdata_file

from wardsum.data.readers.pixels import decode
from wardsum.errors import WardsumError

STEPS = np.array([[0, 1000, 1050, 1100, 4000]] * 2, np.uint16)
VIEW = np.linspace(0, 255, 48).round().astype(np.uint8).reshape(6, 8)
LEFT, BACK, HEAD = np.eye(3)
PLANES = {"axial": (BACK, LEFT), "coronal": (-HEAD, LEFT), "sagittal": (-HEAD, BACK)}


def item(**tags):
    data = Dataset()
    data.update(tags)
    return data


def table(first, bits, entries):
    lut = item(LUTDescriptor=[len(entries), first, bits])
    lut.add_new("LUTData", "OW" if isinstance(entries, bytes) else "US", entries)
    return [lut]


@pytest.fixture
def dicom(tmp_path):
    def dicom(pixels, kind="MONOCHROME2", syntax=None, frame=None, **tags):
        data = item(SOPClassUID=uid.CTImageStorage)
        data.set_pixel_data(np.ascontiguousarray(pixels), kind, 8 * pixels.itemsize)
        data.update(tags)
        data.file_meta.TransferSyntaxUID = syntax or uid.ExplicitVRLittleEndian
        if frame:
            data.PixelData = encaps.encapsulate([frame], fragments_per_frame=2)
            data["PixelData"].VR = "OB"
        data.save_as(tmp_path / "scan.dcm", enforce_file_format=True)
        return decode(tmp_path / "scan.dcm").pixels

    return dicom


@pytest.fixture
def nifti(tmp_path):
    def nifti(voxels, *steps):
        affine = np.eye(4)
        affine[:3, :3] = np.diag([-1, -1, 1]) @ np.transpose(steps)
        nibabel.save(nibabel.Nifti1Image(voxels, affine), tmp_path / "scan.nii")
        return decode(tmp_path / "scan.nii").pixels

    return nifti


@pytest.mark.parametrize("plane", PLANES)
def test_a_slice_looks_the_same_however_dicom_or_nifti_stores_it(plane, dicom, nifti):
    for rows, columns, swapped in itertools.product((1, -1), (1, -1), (False, True)):
        stored = VIEW[::rows, ::columns]
        down, across = PLANES[plane][0] * rows, PLANES[plane][1] * columns
        if swapped:
            stored, down, across = stored.T, across, down
        normal = np.cross(down, across)
        tilted = 0.96 * down + 0.28 * normal
        for seen in (
            dicom(stored, ImageOrientationPatient=[*across, *tilted.round(2)]),
            nifti(stored, down, across, normal),
            nifti(stored[..., None], 5 * tilted, across, normal),
            nifti(stored[None], normal, down, across),
        ):
            np.testing.assert_array_equal(seen, VIEW)


def test_an_x_ray_is_turned_by_its_letters_but_a_mammogram_is_not(dicom):
    np.testing.assert_array_equal(dicom(VIEW[:, ::-1], PatientOrientation=["R", "F"]), VIEW)
    np.testing.assert_array_equal(dicom(VIEW, PatientOrientation=["A", "R"], Modality="MG"), VIEW)


def test_both_formats_give_the_same_slice_of_a_volume_stored_head_first(dicom, nifti):
    volume = np.stack([~VIEW, VIEW, ~VIEW, ~VIEW])
    groups = [item(PlanePositionSequence=[item(ImagePositionPatient=[0, 0, -z])]) for z in range(4)]
    np.testing.assert_array_equal(dicom(volume, PerFrameFunctionalGroupsSequence=groups), VIEW)
    np.testing.assert_array_equal(nifti(volume, -HEAD, BACK, LEFT), VIEW)


def test_a_colour_nifti(nifti):
    voxels = np.zeros((6, 8, 1), [(colour, "u1") for colour in "RGB"])
    voxels["G"][..., 0] = VIEW
    np.testing.assert_array_equal(nifti(voxels, BACK, LEFT, HEAD)[..., 1], VIEW)


WINDOW = {"WindowCenter": [1050, 0], "WindowWidth": [200, 1]}
RAMP = np.linspace(0, 255, 1001).round().astype(np.uint8)


@pytest.mark.parametrize(
    ("tags", "row"),
    [
        ({}, [0, 64, 67, 70, 255]),
        ({"syntax": uid.DeflatedExplicitVRLittleEndian}, [0, 64, 67, 70, 255]),
        (WINDOW, [0, 64, 128, 192, 255]),
        (WINDOW | {"VOILUTFunction": "LINEAR_EXACT"}, [0, 64, 128, 191, 255]),
        (WINDOW | {"VOILUTFunction": "SIGMOID"}, [0, 69, 128, 186, 255]),
        ({"WindowCenter": 1051, "WindowWidth": 1}, [0, 0, 0, 255, 255]),
        ({"WindowCenter": 0, "WindowWidth": 0}, [0, 64, 67, 70, 255]),
        ({"WindowCenter": 0.1, "WindowWidth": 0.4, "RescaleSlope": 1e-4}, [64, 128, 131, 134, 255]),
        ({"VOILUTSequence": table(1000, 8, RAMP[::10].tolist())}, [0, 0, 128, 255, 255]),
        ({"VOILUTSequence": table(500, 8, RAMP[:-1].tobytes())}, [0, 128, 140, 153, 255]),
        ({"VOILUTSequence": table(1050, 12, [0, 4095])}, [0, 0, 0, 255, 255]),
        ({"ModalityLUTSequence": table(1049, 16, [900, 300, 0])}, [255, 255, 85, 0, 0]),
        ({"PixelPaddingValue": 0}, [0, 0, 4, 8, 255]),
        ({"kind": "MONOCHROME1", "PresentationLUTShape": "INVERSE"}, [255, 191, 188, 185, 0]),
        ({"PresentationLUTShape": "INVERSE"}, [255, 191, 188, 185, 0]),
        ({"PresentationLUTSequence": table(0, 8, [*range(255, -1, -1)])}, [255, 191, 188, 185, 0]),
    ],
)
def test_every_form_of_window(tags, row, dicom):
    assert dicom(STEPS, **tags)[0].tolist() == row


def test_an_enhanced_file_keeps_its_window_and_orientation_in_groups(dicom):
    shared = item(
        PixelValueTransformationSequence=[item(RescaleSlope=1, RescaleIntercept=-1050)],
        PlaneOrientationSequence=[item(ImageOrientationPatient=[-1, 0, 0, 0, 1, 0])],
    )
    own = [item(FrameVOILUTSequence=[item(WindowCenter=c, WindowWidth=200)]) for c in (900, 0, 900)]
    seen = dicom(
        np.stack([STEPS] * 3),
        SharedFunctionalGroupsSequence=[shared],
        PerFrameFunctionalGroupsSequence=own,
    )
    assert seen[0].tolist() == [255, 192, 128, 64, 0]


@pytest.mark.parametrize("kind", ["u1", "u2", "f4"])
def test_a_tiff_in_which_white_is_zero(kind, tmp_path):
    stored = STEPS if kind != "u1" else np.array([[255, 191, 188, 185, 0]])  # Pillow inverts these
    Image.fromarray(stored.astype(kind)).save(tmp_path / "a.tif", tiffinfo={262: 0})
    assert decode(tmp_path / "a.tif").pixels[0].tolist() == [255, 191, 188, 185, 0]


@pytest.mark.parametrize("bits", [8, 12, 16])
@pytest.mark.parametrize("signed", [False, True])
@pytest.mark.parametrize("syntax", [uid.JPEGLosslessSV1, uid.JPEGLossless, uid.JPEGLSLossless])
def test_lossless_compression_changes_no_pixel(syntax, signed, bits, dicom):
    values = np.random.default_rng(0).integers(0, 2**bits, (16, 24)) - signed * 2 ** (bits - 1)
    values = values.astype(np.int16 if signed else np.uint16)
    stored = (values.view(np.uint16) & (2**bits - 1)).astype(np.uint8 if bits == 8 else np.uint16)
    if syntax == uid.JPEGLSLossless:
        frame = imagecodecs.jpegls_encode(stored)
    else:
        predictor = 1 if syntax == uid.JPEGLosslessSV1 else 6
        frame = imagecodecs.jpeg8_encode(
            stored, lossless=True, predictor=predictor, bitspersample=bits
        )
    tags = {"syntax": syntax, "BitsStored": bits, "HighBit": bits - 1}
    np.testing.assert_array_equal(dicom(values, frame=frame, **tags), dicom(values))
    with pytest.raises(WardsumError, match="Cannot read the image"):
        dicom(values, frame=frame[: len(frame) // 2], **tags)


def sample(name):
    return decode(Path(get_testdata_file(f"{name}.dcm", download=False))).pixels


@pytest.mark.parametrize(
    ("compressed", "plain", "loss"),
    [
        ("MR_small_jpeg_ls_lossless", "MR_small", 0),
        ("MR_small_jp2klossless", "MR_small", 0),
        ("MR_small_bigendian", "MR_small", 0),
        ("SC_rgb_jpeg_gdcm", "SC_rgb_rle", 0),
        ("SC_rgb_jls_lossy_line", "SC_rgb_rle", 3),
        ("SC_rgb_jls_lossy_sample", "SC_rgb_rle", 3),
        ("SC_ybr_full_422_uncompressed", "SC_rgb_rle", 3),
    ],
)
def test_files_that_other_programs_compressed(compressed, plain, loss):
    assert np.abs(sample(compressed).astype(int) - sample(plain)).mean() <= loss


def test_12_bit_jpeg_shows_the_same_bone_scan_as_jpeg_2000():
    assert np.corrcoef(sample("JPGExtended").ravel(), sample("JPEG2000").ravel())[0, 1] > 0.95


def test_colour_in_separate_planes(dicom):
    colours = np.random.default_rng(0).integers(0, 256, (6, 8, 3), dtype=np.uint8)
    np.testing.assert_array_equal(
        dicom(colours.transpose(2, 0, 1).reshape(6, 8, 3), "RGB", PlanarConfiguration=1), colours
    )
    with pytest.raises(WardsumError, match="HSV"):
        dicom(colours, "RGB", PhotometricInterpretation="HSV")
