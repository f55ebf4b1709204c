import shutil

import nibabel
import numpy as np
import pydicom
import pytest
from PIL import Image, PngImagePlugin
from pydicom.data import get_testdata_file

from wardsum.data.schema import Column, Schema
from wardsum.data.table import load_table, write_clean
from wardsum.errors import WardsumError
from wardsum.learning.answers import cases_of
from wardsum.learning.encoding import encode_features
from wardsum.learning.task import resolve_task

SECRET = "Nordmann"
RAMP = np.linspace(0, 255, 48).round().astype(np.uint8).reshape(6, 8)
LABEL = Column(name="label", kind="category", levels=("ill", "well"))
GREY = Schema(columns=(LABEL,), image=(1, 6, 8))


def save_picture(path, pixels=RAMP):
    text, exif = PngImagePlugin.PngInfo(), Image.Exif()
    text.add_text("Author", SECRET)
    exif[315] = SECRET
    Image.fromarray(pixels).save(path, pnginfo=text, exif=exif, quality=100)


def save_dicom(path, pixels=RAMP, kind="MONOCHROME2", **tags):
    data = pydicom.Dataset()
    data.set_pixel_data(pixels, kind, 8 * pixels.itemsize)
    data.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    data.update({"PatientName": SECRET, "PatientID": SECRET, **tags})
    data.save_as(path, enforce_file_format=True)


def save_nifti(path, reoriented=None):
    volume = np.zeros((8, 6, 4), np.int16)
    volume[..., 2] = RAMP[::-1, ::-1].T  # NIfTI's axes run to the right and the front
    image = nibabel.Nifti1Image(volume, np.eye(4))
    image.header["descrip"] = SECRET
    nibabel.save(image.as_reoriented(reoriented) if reoriented else image, path)


@pytest.fixture
def place(tmp_path):
    def place(name):
        path = tmp_path / "scans" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    return place


@pytest.mark.parametrize(
    ("suffix", "save"),
    [
        (".png", save_picture),
        (".JPG", save_picture),
        (".png", lambda path: save_picture(path, RAMP.astype(np.uint16) * 200)),
        (".dcm", save_dicom),
        ("", save_dicom),
        (".dcm", lambda path: save_dicom(path, ~RAMP, "MONOCHROME1")),
        (".dcm", lambda path: save_dicom(path, np.stack([~RAMP, RAMP, ~RAMP]))),
        (".nii", save_nifti),
        (".nii.gz", lambda path: save_nifti(path, [[2, -1], [0, 1], [1, -1]])),
        (".nii", lambda path: save_nifti(path, [[1, 1], [2, -1], [0, -1]])),
    ],
)
def test_only_the_pixels_are_kept(suffix, save, place, tmp_path):
    save(place(f"ill/{SECRET}{suffix}"))
    table = load_table(tmp_path / "scans", schema=GREY)
    np.testing.assert_allclose(table.images, [[RAMP]], atol=2 if suffix == ".JPG" else 0)
    assert table.frame.to_dict("list") == {"label": ["ill"]}
    write_clean(table, tmp_path / "clean")
    assert SECRET.lower().encode() not in (tmp_path / "clean").read_bytes().lower()


def test_dicom_is_shown_in_its_own_window(place):
    tags = {"RescaleSlope": 2, "RescaleIntercept": -100, "WindowCenter": 0, "WindowWidth": 200}
    save_dicom(place("ill/a.dcm"), **tags, BurnedInAnnotation="YES")
    table = load_table(place("ill"), schema=GREY, labels=labels_for(place, "a.dcm"))
    np.testing.assert_allclose(table.images[0, 0], (RAMP * (510 / 199)).clip(0, 255), atol=0.5)
    assert any("text in their pixels" in note for note in table.notes)


def labels_for(place, *names):
    path = place("labels.csv")
    path.write_text("file,label\n" + "".join(f"{name},ill\n" for name in names))
    return path


@pytest.mark.parametrize(
    "name",
    ["CT_small", "MR_small", *(f"examples_{n}" for n in ("rgb_color", "palette", "jpeg2k"))],
)
def test_scanners_files(name, place):
    path = get_testdata_file(f"{name}.dcm", download=False)
    table = load_table(path, schema=GREY, labels=labels_for(place, name))
    assert table.images.shape == (1, 1, 6, 8)
    assert table.images.std() > 5


def test_folders_give_labels_and_the_test_split(place, tmp_path):
    for number, folder in enumerate(["test/ill"] * 2 + ["train/ill"] * 8 + ["train/well"] * 10):
        save_picture(place(f"{folder}/{number}.png"))
    place("train/._0.png").write_text("left by macOS")
    table = load_table(tmp_path / "scans")
    assert table.schema == GREY
    assert table.frame["label"].tolist() == ["ill"] * 10 + ["well"] * 10
    assert table.held_out.tolist() == [True] * 2 + [False] * 18


def test_folders_named_after_patients_are_not_drafted_as_labels(place, tmp_path):
    for number in range(24):
        name = (SECRET, "Hansen")[number % 2]
        save_dicom(place(f"{name}/{number}.dcm"), PatientID=name)
    with pytest.raises(WardsumError, match="Each folder is of one patient"):
        load_table(tmp_path / "scans")


def load_folders(place, folders, each=10, **options):
    for number, folder in enumerate(folders * each):
        save_picture(place(f"{folder}/{number}.png"), np.full((6, 8), number, np.uint8))
    return load_table(place("any").parent, **options)


@pytest.mark.parametrize(
    "layout", ["{0}/{1}", "train/{0}/{1}/CT", "{0}/images/{1}", "all/Train/{0}/{1}", "{1}/{0}"]
)
def test_patients_folders_give_the_patient_and_never_the_label(layout, place):
    people = [("ill", "Patient_One"), ("ill", "Patient_Two"), ("well", "Patient_Three")]
    keep = ["label"] if layout == "{1}/{0}" else []
    table = load_folders(place, [layout.format(*person) for person in people], keep=keep)
    assert table.schema == GREY
    pairs = set(zip(table.frame["label"], table.patient_ids, strict=True))
    assert pairs == {(label, name.lower()) for label, name in people}


def test_a_class_of_folders_with_any_names_needs_ten_patients(place):
    people = [f"{label}/{SECRET}{label}{name}" for label in LABEL.levels for name in "abcdefghij"]
    table = load_folders(place, people, each=2)
    assert table.schema == GREY
    assert len(set(table.patient_ids)) == 20


@pytest.mark.parametrize(
    "folders",
    [
        ["Patient_One", "Patient_Two"],
        ["TCGA-CS-4941", "TCGA-DU-5849"],
        ["P01/2020-01-01", "P02/2021-01-01"],
        ["ill/Nordmann", "ill/Hansen"],
        ["Nordmann/left", "Nordmann/right", "Hansen/left", "Hansen/right"],
    ],
)
def test_folders_that_may_be_patients_are_not_published_even_if_kept(folders, place):
    with pytest.raises(WardsumError, match="give a labels file"):
        load_folders(place, folders)
    with pytest.raises(WardsumError, match="no column 'label'"):
        load_folders(place, folders, keep=["label"])


def test_a_schema_settles_which_folders_are_classes(place):
    table = load_folders(place, ["a/ill", "a/well", "b/ill", "b/well"], each=1, schema=GREY)
    assert table.frame["label"].tolist() == ["ill", "well"] * 2


def test_one_patients_dicom_folders_are_one_patient(place):
    for folder, patient in [("ill/a", "1"), ("ill/b", "1"), ("well/c", "2"), ("well/d", "3")]:
        save_dicom(place(f"{folder}/scan.dcm"), PatientID=patient)
    assert load_table(place("ill").parent).patient_ids.tolist() == ["1", "1", "2", "3"]


def test_slices_of_one_patient_are_not_several_patients(place):
    for name, patient in [("ill/a", "7"), ("ill/b", "7"), ("well/c", "8"), ("well/d", "9")]:
        save_dicom(place(f"{name}.dcm"), PatientID=patient)
    assert load_table(place("ill").parent, schema=GREY).patient_ids.tolist() == list("7789")


@pytest.mark.parametrize(
    "layout", ["{0}/{1}", "{0}ing/{1}", "xrays/{0}/{1}", "{1}/{0}", "{0}_set/{1}"]
)
def test_the_test_folder_is_held_out_however_it_is_spelled(layout, place):
    folders = [layout.format(split, label) for split in ("Train", "Test") for label in LABEL.levels]
    table = load_folders(place, folders, each=5)
    assert table.schema == GREY
    assert table.held_out.tolist() == ["Test" in name for name in table.row_names]
    assert table.held_out.sum() == 10


def test_the_test_folder_is_held_out_with_a_labels_file(place):
    labels = labels_for(place, "0.png", "1.png")
    table = load_folders(place, ["TEST", "train"], each=1, schema=GREY, labels=labels)
    assert table.held_out.tolist() == [True, False]


@pytest.mark.parametrize("name", ["test-SR", "rtplan", "rtdose", "waveform_ecg", "liver_1frame"])
def test_dicom_objects_that_are_no_scans_are_skipped(name, place):
    shutil.copy(get_testdata_file(f"{name}.dcm", download=False), place("ill/other.dcm"))
    with pytest.raises(WardsumError, match="holds no scan"):
        load_table(place("ill").parent, schema=GREY)
    save_dicom(place("ill/scan.dcm"))
    table = load_table(place("ill").parent, schema=GREY)
    assert table.row_names.tolist() == ["ill/scan.dcm"]
    assert any("Skipped 1 DICOM file" in note for note in table.notes)


def test_a_scan_that_lost_its_pixels_is_refused_and_not_skipped(place):
    save_dicom(path := place("ill/scan.dcm"))
    data = pydicom.dcmread(path)
    del data.PixelData, data.Rows, data.PhotometricInterpretation
    data.save_as(path)
    with pytest.raises(WardsumError, match="Cannot read the image"):
        load_table(place("ill").parent, schema=GREY)


def test_a_labels_file_orders_the_rows_and_names_the_patients(place, write, tmp_path):
    for number in (1, 2, 3):
        save_picture(place(f"P{number}.png"), np.full((6, 8), number, np.uint8))
    labels = write("label,patient_id,split\nwell,P3,test\nill,P1,train\n")
    table = load_table(tmp_path / "scans", schema=GREY, labels=labels, patient_id="patient_id")
    assert table.images[:, 0, 0, 0].tolist() == [3, 1]
    assert table.frame["label"].tolist() == ["well", "ill"]
    assert table.patient_ids.tolist() == ["p3", "p1"]
    assert table.held_out.tolist() == [True, False]
    assert any("Left out 1 image" in note for note in table.notes)


@pytest.mark.parametrize(
    ("names", "complaint"),
    [
        (["a.png", "../outside.png"], "row 3.*does not name exactly one image"),
        (["a.png", "a"], "twice"),
        (["a.png", "broken.png"], "Cannot read the image .*broken.png"),
    ],
)
def test_a_mistaken_labels_file_or_image_is_explained(names, complaint, place, tmp_path):
    save_picture(place("a.png"))
    save_picture(tmp_path / "outside.png")
    place("broken.png").write_bytes(place("a.png").read_bytes()[:60])
    with pytest.raises(WardsumError, match=complaint):
        load_table(tmp_path / "scans", schema=GREY, labels=labels_for(place, *names))


def test_mixed_sizes_and_colours_get_one_shape(place, tmp_path):
    save_picture(place("ill/a.png"))
    save_picture(place("well/b.png"), np.full((200, 300, 3), (255, 0, 0), np.uint8))
    table = load_table(tmp_path / "scans", keep=["label"])
    assert table.schema.image == (3, 224, 320)
    assert table.images[1, :, 9, 9].tolist() == [255, 0, 0]


def test_prediction_takes_an_image_without_a_label(place):
    save_picture(place("a.png"))
    task = resolve_task({"site": GREY}, "label")
    table = cases_of(task, place("a.png")).table
    assert table.row_names.tolist() == ["a.png"]
    np.testing.assert_allclose(encode_features(task, table), [[RAMP / 127.5 - 1]], atol=1e-6)
    with pytest.raises(WardsumError, match="images are needed"):
        cases_of(task, labels_for(place, "a.png"))


@pytest.mark.parametrize("pixels", [RAMP, RAMP[None], RAMP[..., None], RAMP / 255])
def test_npz_layouts(pixels, tmp_path):
    np.savez(tmp_path / "a.npz", x=[pixels] * 2, y=["well", "ill"], patient_ids=[7, 7])
    table = load_table(tmp_path / "a.npz", schema=GREY)
    np.testing.assert_array_equal(table.images, [[RAMP]] * 2)
    assert table.frame["label"].tolist() == ["well", "ill"]
    assert table.patient_ids.tolist() == ["7", "7"]


@pytest.mark.parametrize(
    ("arrays", "complaint"),
    [
        ({"pictures": [RAMP]}, "no images"),
        ({"images": [RAMP], "labels": [0, 1]}, "one label for each"),
        ({"images": [RAMP * 2.0], "labels": [0]}, "pixels must be"),
        ({"images": np.zeros((1, 6, 8, 4)), "labels": [0]}, "transparency"),
        ({"images": RAMP, "labels": [0]}, "not grey or colour"),
        ({"images": [RAMP], "labels": np.array([{}])}, "allow_pickle"),
    ],
)
def test_a_mistaken_npz_is_explained(arrays, complaint, tmp_path):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(WardsumError, match=complaint):
        load_table(tmp_path / "a.npz", schema=GREY)
