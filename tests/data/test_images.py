import nibabel
import numpy as np
import pydicom
import pytest
from PIL import Image, PngImagePlugin
from pydicom.data import get_testdata_file

from wardsum.data.schema import Column, Schema
from wardsum.data.table import load_table, write_clean
from wardsum.errors import WardsumError
from wardsum.learning.encoding import encode_features, load_for_prediction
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
    volume[..., 2] = np.rot90(RAMP, -1)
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
    np.testing.assert_allclose(table.images[0, 0], (RAMP * 2.55).clip(0, 255), atol=1)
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
    with pytest.raises(WardsumError, match=r"(?s)of one patient.*Dropped 'label'"):
        load_table(tmp_path / "scans")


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
    assert table.schema.image == (3, 64, 64)
    assert table.images[1, :, 9, 9].tolist() == [255, 0, 0]


def test_prediction_takes_an_image_without_a_label(place):
    save_picture(place("a.png"))
    task = resolve_task({"site": GREY}, "label")
    table = load_for_prediction(task, place("a.png"))
    assert table.row_names.tolist() == ["a.png"]
    np.testing.assert_allclose(encode_features(task, table), [[RAMP / 127.5 - 1]], atol=1e-6)
    with pytest.raises(WardsumError, match="images are needed"):
        load_for_prediction(task, labels_for(place, "a.png"))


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
        ({"images": RAMP, "labels": [0]}, "not grey or colour"),
        ({"images": [RAMP], "labels": np.array([{}])}, "allow_pickle"),
    ],
)
def test_a_mistaken_npz_is_explained(arrays, complaint, tmp_path):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(WardsumError, match=complaint):
        load_table(tmp_path / "a.npz")
