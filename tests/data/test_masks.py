import json

import nibabel
import numpy as np
import pydicom
import pytest
from PIL import Image

from tests.scans import BACK, HEAD, LEFT, ct_image, nifti_of, save_nifti, save_series
from wardsum.data.cases import load_cases
from wardsum.data.mask_files import mask_file
from wardsum.data.schema import Mask, Pixels, Schema
from wardsum.data.schema.mock import mock_table
from wardsum.data.table import load_table, load_tables, read_clean, write_clean
from wardsum.errors import WardsumError

CT = np.random.default_rng(0).integers(-1000, 3000, (5, 6, 8)).astype(np.int16)
MARKS = (CT > 0).astype(np.uint8) + (CT > 2000)
LEVELS = Mask(levels=("background", "label_1", "label_2"), values=(0, 1, 2))
OBLIQUE = ((0, -0.7, 2.4), (0, 0.48, 0.14), (-0.8, 0, 0))
TILTED = (2.5 * HEAD, (0, 0.48, 0.14), 0.8 * LEFT)


def write_mask(places, geometry, mask, path):
    assert path.name.endswith(geometry.suffix)
    path.write_bytes(mask_file(places, geometry, mask))


def save_picture(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path)


def save_cases(folder, names="ab"):
    for name in names:
        save_nifti(folder / f"images/{name}.nii", CT)
        save_nifti(folder / f"masks/{name}.nii.gz", MARKS)
    return folder


def test_masks_lie_on_their_images_however_they_are_stored(tmp_path):
    save_cases(tmp_path, "abc")
    save_nifti(
        tmp_path / "masks/b.nii.gz", nifti_of(MARKS).as_reoriented([[2, -1], [0, 1], [1, -1]])
    )
    save_nifti(tmp_path / "masks/c.nii.gz", np.zeros(CT.shape, "f4"))
    write_clean(load_table(tmp_path), tmp_path / "clean")
    table = read_clean(tmp_path / "clean")
    assert (table.schema.mask, table.masks.dtype) == (LEVELS, np.uint8)
    np.testing.assert_array_equal(table.masks, [MARKS, MARKS, 0 * MARKS])
    np.testing.assert_array_equal(table.images[:, 0], [CT] * 3)
    assert table.frame.to_dict("list") == {"marked": [1, 1, 0]}


@pytest.mark.parametrize(
    ("name", "mask", "complaint"),
    [
        ("a.nii.gz", nifti_of(MARKS[:4]), "4 x 6 x 8, and its image is 5 x 6 x 8"),
        ("a.nii.gz", nifti_of(MARKS, (2.5 * HEAD, 0.5 * BACK, -0.8 * LEFT)), "direction differs"),
        ("a.nii.gz", nifti_of(MARKS, (3 * HEAD, 0.5 * BACK, 0.8 * LEFT)), "spacing"),
        ("a.nii.gz", nifti_of(MARKS * np.float32(0.5)), "value 0.5, as a blurred"),
        ("a.nii.gz", nifti_of(MARKS + (CT.max() == CT)), "'images/a.nii' holds the value 3"),
        ("a_mask.nii", nifti_of(MARKS), "several masks: 'masks/a.nii.gz', 'masks/a_mask.nii'"),
        ("a.nii.gz", nifti_of(MARKS, (2.5 * LEFT, 0.5 * BACK, 0.8 * HEAD)), "direction differs"),
        ("z.nii", nifti_of(MARKS), "no image for 'masks/z.nii'"),
        ("../images/z.nii", nifti_of(CT), "no mask for 'images/z.nii'"),
    ],
)
def test_a_mask_that_does_not_match_is_refused(name, mask, complaint, tmp_path):
    save_nifti(save_cases(tmp_path, "abc") / "masks" / name, mask)
    with pytest.raises(WardsumError, match=complaint):
        load_table(tmp_path)


def test_a_schema_names_the_levels_and_resampling_makes_no_new_one(tmp_path):
    save_nifti(save_cases(tmp_path, "a") / "masks/a.nii.gz", (MARKS > 1) * np.uint8(4))
    (path := tmp_path / "schema.toml").write_text(
        "version = 1\nimage = [1, 16, 6, 8]\n"
        "pixels = { range = [-1024, 3071], spacing = [1.25, 0.5, 0.8] }\n"
        'mask = { levels = ["rest", "oedema", "core"], values = [0, 2, 4] }\n'
    )
    assert load_table(tmp_path).schema.mask.levels == ("background", "label_4")
    table = load_table(tmp_path, schema=Schema.load(path))
    np.testing.assert_array_equal(table.masks[0, :10], 2 * (MARKS > 1).repeat(2, 0))
    assert not table.masks[0, 10:].any()
    write_mask(table.masks[0], table.geometries[0], table.schema.mask, tmp_path / "a.nii.gz")
    np.testing.assert_array_equal(nibabel.load(tmp_path / "a.nii.gz").dataobj, 4 * (MARKS > 1))
    save_cases(tmp_path := tmp_path / "other")
    with pytest.raises(WardsumError, match="its mask holds the value 1"):
        load_table(tmp_path, schema=Schema.load(path))


def test_nnu_nets_folders(tmp_path):
    for case in ("imagesTr/BR_0001", "imagesTr/BR_0002", "imagesTs/BR_0003", "imagesTs/BR_0004"):
        save_nifti(tmp_path / f"{case}_0000.nii.gz", CT)
        save_nifti(
            tmp_path / f"{case}_0001.nii.gz", nifti_of(-CT).as_reoriented([[1, 1], [0, -1], [2, 1]])
        )
    for case in ("labelsTr/BR_0001", "labelsTr/BR_0002", "labelsTs/BR_0003"):
        save_nifti(tmp_path / f"{case}.nii.gz", MARKS)
    about = {
        "channel_names": {"1": "T2", "0": "T1"},
        "labels": {"background": 0, "core": 2, "rim": 1},
    }
    (tmp_path / "dataset.json").write_text(json.dumps(about))
    table = load_table(tmp_path)
    assert table.schema.mask == LEVELS.changed(levels=("background", "rim", "core"))
    assert (table.schema.names, table.schema.pixels.channels) == (("marked",), ("T1", "T2"))
    np.testing.assert_array_equal(table.images, [[CT, -CT]] * 3)
    assert table.held_out.tolist() == [False, False, True]
    assert any("Left out 1 case" in note for note in table.notes)
    new = load_cases(tmp_path / "imagesTs", table.schema.changed(mask=None), optional=["marked"])
    assert new.table.row_names.tolist() == ["BR_0003.nii.gz", "BR_0004.nii.gz"]

    swapped = table.schema.mask.changed(values=(0, 2, 1))
    with pytest.raises(WardsumError, match=r"dataset\.json has the levels"):
        load_table(tmp_path, schema=table.schema.changed(mask=swapped))
    swapped = table.schema.pixels.changed(channels=("T2", "T1"))
    with pytest.raises(WardsumError, match=r"dataset\.json has the channels"):
        load_table(tmp_path, schema=table.schema.changed(pixels=swapped))
    (tmp_path / "imagesTr/BR_0001_0000.nii.gz").unlink()
    with pytest.raises(WardsumError, match="without a gap"):
        load_table(tmp_path)


def test_the_decathlons_folders(tmp_path):
    for case in ("liver_1", "liver_2"):
        save_nifti(tmp_path / f"imagesTr/{case}.nii.gz", CT)
        save_nifti(tmp_path / f"labelsTr/{case}.nii.gz", MARKS)
    about = {"modality": {"0": "CT"}, "labels": {"0": "background", "1": "liver", "2": "cancer"}}
    (tmp_path / "dataset.json").write_text(json.dumps(about), "utf-8-sig")
    schema = load_table(tmp_path).schema
    assert (schema.pixels.unit, schema.mask.levels) == ("HU", ("background", "liver", "cancer"))
    (tmp_path / "dataset.json").write_text(json.dumps({"labels": {"background": 0, "ignore": 1}}))
    with pytest.raises(WardsumError, match="`ignore` label"):
        load_table(tmp_path)


@pytest.mark.parametrize("steps", [OBLIQUE, TILTED, (-2 * LEFT, -0.5 * HEAD, 0.8 * BACK)])
def test_a_series_mask_goes_back_onto_the_places_that_dicom_states(steps, tmp_path):
    steps = np.array(steps)
    for case in "ab":
        series = save_series(tmp_path / f"images/{case}/CT", CT, case, steps)
        save_nifti(tmp_path / f"masks/{case}.nii", nifti_of(MARKS, steps))
    table = load_table(tmp_path)
    assert table.patient_ids.tolist() == ["a", "b"]
    write_mask(table.masks[1], table.geometries[1], LEVELS, tmp_path / "b.nii.gz")
    written = nibabel.load(tmp_path / "b.nii.gz")
    voxels = np.asarray(written.dataobj)
    for data in map(pydicom.dcmread, series.iterdir()):
        across, down = np.reshape(data.ImageOrientationPatient, (2, 3))
        rows, columns = np.indices((6, 8))[..., None] * np.reshape(data.PixelSpacing, (2, 1, 1, 1))
        places = (data.ImagePositionPatient + rows * down + columns * across) * [-1, -1, 1]
        indices = nibabel.affines.apply_affine(np.linalg.inv(written.affine), places)
        np.testing.assert_allclose(indices, indices.round(), atol=1e-3)
        values = data.pixel_array.astype(int) - 1024
        found = voxels[tuple(np.moveaxis(indices.round().astype(int), 2, 0))]
        np.testing.assert_array_equal(found, 1 * (values > 0) + (values > 2000))


@pytest.mark.parametrize("codes", [(1, 0), (0, 4), (0, 0)])
@pytest.mark.parametrize("cut", [np.s_[:], np.s_[:, 2:3]], ids=["volume", "coronal slice"])
def test_a_niftis_mask_goes_back_with_its_affine_and_no_other_tag(codes, cut, tmp_path):
    for folder, values in [("images", CT), ("masks", MARKS)]:
        image = nifti_of(values[cut], OBLIQUE).as_reoriented([[1, -1], [2, 1], [0, 1]])
        image.header["descrip"] = "Nordmann"
        affine = image.affine
        image.set_qform(affine, codes[0]), image.set_sform(affine, codes[1])
        source = nibabel.load(save_nifti(tmp_path / folder / "a.nii", image))
    table = load_table(tmp_path)
    write_mask(table.masks[0], table.geometries[0], LEVELS, tmp_path / "a.nii.gz")
    written = nibabel.load(tmp_path / "a.nii.gz")
    np.testing.assert_array_equal(written.dataobj, source.dataobj)
    np.testing.assert_allclose(written.affine, source.affine, atol=1e-5)
    assert (written.header["qform_code"], written.header["sform_code"]) == codes
    assert written.header["descrip"] == b""


@pytest.mark.parametrize(("mode", "value"), [("L", 255), ("1", 255), ("RGB", 255), ("P", 1)])
def test_pictures_with_png_masks(mode, value, tmp_path):
    marks = (CT[0] > 0).repeat(2, 0).repeat(2, 1)
    mask = Image.fromarray(marks * np.uint8(value))
    if mode == "P":
        mask.putpalette([0, 0, 0, 200, 30, 30])
    for name in ("Hansen/1", "Hansen/2", "Nordmann/1"):
        save_picture(tmp_path / f"images/{name}.jpg", marks * np.uint8(99))
        save_picture(tmp_path / f"masks/{name}_mask.png", mask.convert(mode))
    schema = load_table(tmp_path).schema
    assert (schema.image, schema.pixels, schema.names) == ((1, 12, 16), None, ("marked",))
    assert schema.mask == Mask(levels=("background", "foreground"), values=(0, value))
    table = load_table(tmp_path, schema=schema.changed(image=(1, 6, 8)))
    assert table.patient_ids.tolist() == ["hansen", "hansen", "nordmann"]
    np.testing.assert_array_equal(table.masks, [CT[0] > 0] * 3)
    write_mask(table.masks[0], table.geometries[0], schema.mask, tmp_path / "a.png")
    np.testing.assert_array_equal(Image.open(tmp_path / "a.png"), marks * value)


def test_a_mark_that_resizing_loses_is_reported(tmp_path):
    save_picture(tmp_path / "images/a.png", MARKS[0])
    save_picture(tmp_path / "masks/a.png", np.arange(48).reshape(6, 8) == 0)
    whole = load_table(tmp_path)
    small = load_table(tmp_path, schema=whole.schema.changed(image=(1, 3, 4)))
    assert (whole.notes, small.frame["marked"].tolist()) == ((), [0])
    assert any("lost a small mark" in note for note in small.notes)


def test_a_png_mask_turns_with_its_dicom_image(tmp_path):
    for name in "ab":
        save_picture(tmp_path / f"masks/{name}.png", MARKS[0])
        (tmp_path / "images").mkdir(exist_ok=True)
        data = ct_image(CT[0], PatientOrientation=["F", "R"])
        data.save_as(tmp_path / f"images/{name}.dcm", enforce_file_format=True)
    table = load_table(tmp_path)
    np.testing.assert_array_equal(table.images[0, 0], CT[0].T[:, ::-1])
    np.testing.assert_array_equal(table.masks[0], MARKS[0].T[:, ::-1])
    write_mask(table.masks[0], table.geometries[0], LEVELS, tmp_path / "a.png")
    np.testing.assert_array_equal(Image.open(tmp_path / "a.png"), MARKS[0])


@pytest.mark.parametrize(
    ("mask", "complaint"),
    [
        (MARKS[0].T, "6 x 8 x 1, and its image is 8 x 6 x 1"),
        (MARKS[:3].transpose(1, 2, 0), "in colours"),
        (np.dstack([0 * MARKS[0]] * 3 + [MARKS[0]]), "by transparency alone"),
        (np.arange(0, 240, 5, np.uint8).reshape(6, 8), "blurred"),
        (np.array([0, 1, 255] * 16, np.uint8).reshape(6, 8), "other masks mark with 1"),
    ],
)
def test_a_picture_that_is_no_mask_of_its_image_is_refused(mask, complaint, tmp_path):
    save_picture(tmp_path / "images/a.png", MARKS[0])
    save_picture(tmp_path / "masks/a.png", mask)
    with pytest.raises(WardsumError, match=complaint):
        load_table(tmp_path)


@pytest.mark.parametrize(("usual", "slip"), [(1, 255), (255, 1)])
def test_the_one_mask_that_marks_otherwise_is_named(usual, slip, tmp_path):
    for name, value in zip("abc", [usual, slip, usual], strict=True):
        save_picture(tmp_path / f"images/{name}.png", MARKS[0])
        save_picture(tmp_path / f"masks/{name}.png", (MARKS[0] > 0) * np.uint8(value))
    with pytest.raises(WardsumError, match=rf"'images/b.png' holds the value {slip},.* {usual}\."):
        load_table(tmp_path)


def test_masks_beside_their_images_are_no_images_of_a_class(tmp_path):
    images = ["benign/a (1)", "benign/a (1)_2", "malignant/b", "malignant/a (1)_label"]
    images += [f"{kind}/{number}" for kind in ("benign", "malignant") for number in range(5)]
    for name in [*images, "benign/a (1)_mask", "benign/a (1)_mask_1", "malignant/b-Seg"]:
        save_picture(tmp_path / f"{name}.png", MARKS[0] if name in images else 0 * MARKS[0])
    table = load_table(tmp_path)
    assert len(table) == len(images)
    assert all(image.any() for image in table.images)
    assert any("Left out 3 files named as the mask" in note for note in table.notes)


def test_mock_volumes_fit_their_schema_and_many_take_little_memory(tmp_path):
    schema = load_table(save_cases(tmp_path)).schema
    for image, rows in [((2, 5, 6, 8), 9), ((1, 32, 128, 128), 100_000)]:
        pixels = Pixels(range=(-1024, 3071), type="int16")
        mock = mock_table(schema.changed(image=image, pixels=pixels), rows)
        assert (mock.images.shape, mock.images.dtype) == ((rows, *image), np.int16)
        assert (mock.masks.shape, mock.depths[-1]) == ((rows, *image[1:]), image[1])
        last, marks = mock.images[-1, -1], mock.masks[-1]
        assert np.unique(marks).tolist() == [0, 1, 2]
        assert -1024 <= last.min() <= last[marks == 0].max() < last[marks > 0].min() <= 3071
        assert (mock.masks[0] != marks).any()


def test_tcga_lgg_is_read_as_nibabel_reads_it(public_data):
    folders = [public_data / "tcga-lgg" / site for site in ("CS", "EZ")]
    for folder, table in zip(folders, load_tables(folders), strict=True):
        assert table.schema.image == (1, 32, 64, 64)
        name, depth = table.row_names[-1].removeprefix("images/"), table.depths[-1]
        for kind, ours in [("images", table.images[-1, 0]), ("masks", table.masks[-1])]:
            theirs = nibabel.as_closest_canonical(nibabel.load(folder / kind / name))
            np.testing.assert_array_equal(ours[:depth], theirs.get_fdata().T[:, ::-1, ::-1])
