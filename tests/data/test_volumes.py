import itertools
import shutil
import tracemalloc

import imagecodecs
import nibabel
import numpy as np
import pydicom
import pytest
from PIL import Image
from pydicom.data import get_testdata_file
from pydicom.pixels import apply_modality_lut
from scipy import ndimage

from tests.scans import BACK, HEAD, LEFT, ct_image, item, nifti_of, save_nifti, save_series
from wardsum.data import scratch
from wardsum.data.cases import load_cases
from wardsum.data.geometry import interpolated, nearest
from wardsum.data.schema import Column, Pixels, Schema
from wardsum.data.table import load_table, load_tables, read_clean, write_clean
from wardsum.errors import WardsumError
from wardsum.learning.encoding import encode_features
from wardsum.learning.task import resolve_task

CT = np.random.default_rng(0).integers(-1000, 3000, (5, 6, 8)).astype(np.int16)
LABEL = Column(name="label", kind="category", levels=("ill", "well"))
HOUNSFIELD = Pixels(range=(-1024, 3071), type="int16", unit="HU", spacing=(2.5, 0.5, 0.8))
VOLUMES = Schema(columns=(LABEL,), image=(1, 5, 6, 8), pixels=HOUNSFIELD)
FLAT = VOLUMES.changed(image=(1, 6, 8), pixels=HOUNSFIELD.changed(spacing=None))


def read(source, schema=VOLUMES):
    return load_cases(source, schema, optional=["label"]).table


def drafted(folder):
    return load_table(folder, keep=["label"])


def test_a_ct_series_is_one_row_in_hounsfield_units(tmp_path):
    save_series(tmp_path / "scans/ill/a", CT, "17")
    save_series(tmp_path / "scans/well/b", CT[::-1], "18")
    save_series(tmp_path / "scans/well/c", CT, "19")
    table = load_table(tmp_path / "scans")
    assert table.schema == VOLUMES
    assert table.images.dtype == np.int16
    np.testing.assert_array_equal(table.images[:, 0], [CT, CT[::-1], CT])
    assert table.patient_ids.tolist() == ["17", "18", "19"]
    write_clean(table, tmp_path / "clean")
    assert b"nordmann" not in (tmp_path / "clean").read_bytes().lower()
    stored = read_clean(tmp_path / "clean")
    assert (stored.schema, stored.depths.tolist(), stored.geometries) == (VOLUMES, [5] * 3, None)
    np.testing.assert_array_equal(stored.images, table.images)


def test_every_order_of_axes_gives_the_volume_that_nibabel_turns_to_lps(tmp_path):
    source = nifti_of(CT)
    lps = nibabel.orientations.axcodes2ornt("LPS")
    for axes in itertools.permutations(range(3)):
        for signs in itertools.product((1, -1), repeat=3):
            image = source.as_reoriented(np.transpose([axes, signs]))
            turn = nibabel.orientations.ornt_transform(nibabel.io_orientation(image.affine), lps)
            np.testing.assert_array_equal(image.as_reoriented(turn).get_fdata().T, CT)
            save_nifti(tmp_path / f"{axes}{signs}.nii", image)
    table = read(tmp_path)
    np.testing.assert_array_equal(table.images[:, 0], [CT] * 48)
    assert len(set(table.row_digests)) == 1


@pytest.mark.parametrize(
    "axes", [(0, 1, 2), (1, 0, 2), (2, 0, 1)], ids=["axial", "coronal", "sagittal"]
)
@pytest.mark.parametrize("signs", [(1, 1, 1), (-1, 1, -1), (1, -1, 1)])
def test_a_series_in_any_plane_gives_the_same_volume(axes, signs, tmp_path):
    steps = (np.array([2.5 * HEAD, 0.5 * BACK, 0.8 * LEFT]) * np.c_[list(signs)])[list(axes)]
    stored = CT[:: signs[0], :: signs[1], :: signs[2]].transpose(axes)
    np.testing.assert_array_equal(read(save_series(tmp_path, stored, steps=steps)).images, [[CT]])


def test_an_enhanced_file_is_a_volume_with_each_frames_own_scale(tmp_path):
    order, shifts = [3, 0, 4, 1, 2], np.arange(5)
    shared = item(
        PlaneOrientationSequence=[item(ImageOrientationPatient=[1, 0, 0, 0, 1, 0])],
        PixelMeasuresSequence=[item(PixelSpacing=[0.5, 0.8])],
    )
    own = [
        item(
            PlanePositionSequence=[item(ImagePositionPatient=[0, 0, 2.5 * place])],
            PixelValueTransformationSequence=[item(RescaleSlope=1, RescaleIntercept=-1024 - shift)],
        )
        for place, shift in zip(order, shifts.tolist(), strict=True)
    ]
    data = ct_image(
        CT[order] + shifts[:, None, None],
        SharedFunctionalGroupsSequence=[shared],
        PerFrameFunctionalGroupsSequence=own,
    )
    data.save_as(tmp_path / "a.dcm", enforce_file_format=True)
    np.testing.assert_array_equal(read(tmp_path).images, [[CT]])


def test_series_in_one_folder_are_told_apart_and_scouts_are_skipped(tmp_path):
    save_series(tmp_path, CT, "1", series="1.2.1")
    save_series(tmp_path, CT[::-1], "2", series="1.2.2")
    save_series(tmp_path, CT[:2], "2", ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    (tmp_path / "labels.csv").write_text("mrn,label\n2,well\n1,ill\n")
    table = load_table(tmp_path, schema=VOLUMES, labels=tmp_path / "labels.csv", patient_id="mrn")
    np.testing.assert_array_equal(table.images[:, 0], [CT[::-1], CT])
    assert any("Skipped 2 DICOM images" in note for note in table.notes)


def test_slices_with_labels_of_their_own_stay_rows(tmp_path):
    names = sorted(path.name for path in save_series(tmp_path / "scans", CT).iterdir())
    (tmp_path / "labels.csv").write_text("file,label\n" + "".join(f"{n},ill\n" for n in names))
    table = load_table(tmp_path / "scans", labels=tmp_path / "labels.csv", keep=["label"])
    assert (table.schema.image, table.schema.pixels, len(table)) == ((1, 6, 8), FLAT.pixels, 5)


def test_a_nifti_file_that_states_no_orientation_is_noted(tmp_path):
    voxels = CT[:2, :2, :2]
    for name in "ab":
        save_nifti(tmp_path / "stated" / name / "scan.nii", voxels)
        save_nifti(tmp_path / "unstated" / name / "scan.nii", nibabel.Nifti1Image(voxels, None))
    assert "no orientation" in " ".join(read(tmp_path / "unstated").notes)
    assert "no orientation" not in " ".join(read(tmp_path / "stated").notes)


def at_height(folder, height):
    paths = sorted(folder.iterdir())
    return next(p for p in paths if pydicom.dcmread(p).ImagePositionPatient[2] == height)


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda folder: at_height(folder, 305).unlink(), "2.5 to 5 mm apart"),
        (lambda folder: shutil.copy(at_height(folder, 305), folder / "z.dcm"), "at one place"),
        (lambda f: save_series(f, CT[:1, :4], series="1.2"), "differ in size"),
        (lambda folder: [path.unlink() for path in sorted(folder.iterdir())[1:]], "single slice"),
        (
            lambda folder: save_series(
                folder, CT, series="1.2", Modality="MR", SOPClassUID=pydicom.uid.MRImageStorage
            ),
            "no CT scan",
        ),
        (lambda folder: save_series(folder, np.tile(CT, (2, 1, 1))), "8 x 6 x 10 voxels.*room"),
        (lambda folder: save_nifti(folder / "a.nii", CT + np.float32(0.5)), "cannot hold"),
        (lambda folder: save_nifti(folder / "a.nii", np.stack([CT, CT], 3)), "2 channels, not 1"),
        (lambda folder: Image.new("L", (8, 6)).save(folder / "a.png"), "flat image"),
    ],
)
def test_what_is_not_the_schemas_volume_is_refused(spoil, complaint, tmp_path):
    spoil(save_series(tmp_path, CT, series="1.2"))
    with pytest.raises(WardsumError, match=complaint):
        load_table(tmp_path, schema=VOLUMES)


def test_only_scans_to_predict_for_are_read_beside_one_that_does_not_fit(tmp_path):
    for name, voxels in zip("abc", (np.tile(CT, (2, 1, 1)), CT, CT), strict=True):
        save_nifti(tmp_path / f"ill/{name}.nii", voxels)
    (tmp_path / "ill/c.nii").write_bytes(b"damaged")
    cases = load_cases(tmp_path, VOLUMES)
    large, sound, damaged = cases.row_faults
    assert "8 x 6 x 10 voxels" in large
    assert "Cannot read" in damaged
    assert (sound, cases.table.depths.tolist()) == ("", [0, 5, 0])
    np.testing.assert_array_equal(cases.table.images[1, 0], CT)
    with pytest.raises(WardsumError, match="8 x 6 x 10 voxels"):
        load_table(tmp_path, schema=VOLUMES)


def test_slices_are_resampled_alike_in_any_batches_and_a_blank_scan_stays_blank(monkeypatch):
    whole = [*interpolated(CT, (11, 7, 5))]
    monkeypatch.setattr("wardsum.data.geometry._VOXELS_AT_ONCE", 100)
    np.testing.assert_allclose([*interpolated(CT, (11, 7, 5))], whole, atol=0.01)
    assert np.ptp([*interpolated(np.full((9, 13, 17), -1000, np.int16), (7, 11, 5))]) == 0


def test_one_patients_many_scans_do_not_set_the_drafts_spacing(tmp_path):
    for number, (patient, step) in enumerate([(1, 0.43)] * 4 + [(2, 0.8), (3, 0.8)]):
        scan = nifti_of(CT + number, (2.5 * HEAD, 0.5 * BACK, step * LEFT))
        save_nifti(tmp_path / f"ill/Patient_{patient}/{number}.nii", scan)
    assert drafted(tmp_path).schema.pixels.spacing == (2.5, 0.5, 0.8)


def test_registering_holds_one_volume_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(scratch, "HELD_BYTES", 0)
    monkeypatch.setattr("wardsum.data.geometry._VOXELS_AT_ONCE", 1)
    voxels = np.zeros((64, 128, 128), np.int16)
    for number in range(3):
        scan = nifti_of(voxels + number, (2.5 * HEAD, 0.5 * BACK, 0.7 * LEFT))
        save_nifti(tmp_path / f"ill/{number}.nii", scan)
    tracemalloc.start()
    load_table(tmp_path, schema=VOLUMES.changed(image=(1, *voxels.shape)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3 * voxels.nbytes


def test_a_volume_is_resampled_to_the_spacing_and_padded_with_its_lowest_value(tmp_path):
    save_nifti(tmp_path / "a.nii", nifti_of(CT, (5 * HEAD, 0.5 * BACK, 0.8 * LEFT)))
    microns = nifti_of(CT, (2510 * HEAD, 490 * BACK, 800 * LEFT))
    microns.header.set_xyzt_units("micron")
    save_nifti(tmp_path / "b.nii", microns)
    table = read(tmp_path, VOLUMES.changed(image=(1, 12, 8, 8)))
    assert table.depths.tolist() == [10, 5]
    wanted = np.full((2, 12, 8, 8), CT.min(), float)
    wanted[0, :10, 1:7] = ndimage.zoom(CT / 1, (2, 1, 1), order=1, mode="nearest", grid_mode=True)
    wanted[1, :5, 1:7] = CT
    np.testing.assert_allclose(table.images[:, 0], wanted, atol=0.501)
    assert any("Resized 1 image" in note for note in table.notes)


@pytest.mark.parametrize("sides", [(1, 5, 7), (1, 31, 50), (1, 4, 60)])
def test_resampling_agrees_with_pillow(sides):
    plane = np.random.default_rng(0).normal(size=(17, 23)).astype(np.float32)
    for ours, kind in [(interpolated, "BILINEAR"), (nearest, "NEAREST")]:
        theirs = Image.fromarray(plane).resize(sides[:0:-1], Image.Resampling[kind])
        np.testing.assert_allclose([*ours(plane[None], sides)], [theirs], atol=1e-5)


@pytest.mark.parametrize("name", ["CT_small", "MR_small", "MR_small_jpeg_ls_lossless"])
def test_a_scanners_slice_keeps_the_values_that_pydicom_gives(name, tmp_path):
    plain = pydicom.dcmread(get_testdata_file(f"{name[:8]}.dcm", download=False))
    (tmp_path / "ill").mkdir()
    shutil.copy(get_testdata_file(f"{name}.dcm", download=False), tmp_path / "ill")
    table = drafted(tmp_path)
    np.testing.assert_array_equal(table.images, [[apply_modality_lut(plain.pixel_array, plain)]])
    assert table.schema.pixels.unit == ("HU" if name == "CT_small" else "")
    shown = load_table(tmp_path, schema=table.schema.changed(pixels=None))
    assert shown.images.dtype == np.uint8
    assert shown.row_digests == table.row_digests  # or its spent budget would be forgotten


def test_an_x_ray_in_which_white_is_zero_rises_towards_white(tmp_path):
    tags = {"PhotometricInterpretation": "MONOCHROME1", "BitsStored": 12, "RescaleIntercept": 0}
    ct_image(CT[0], **tags).save_as(tmp_path / "a.dcm", enforce_file_format=True)
    schema = FLAT.changed(pixels=Pixels(range=(0, 4096)))
    np.testing.assert_array_equal(read(tmp_path, schema).images, [[4095 - (CT[0] + 1024)]])


def test_values_beyond_the_range_are_kept_and_pictures_are_no_measurements(tmp_path):
    save_nifti(tmp_path / "a.nii", CT * np.int16(2))
    table = read(tmp_path)
    assert any("beyond the range" in note for note in table.notes)
    x = encode_features(resolve_task({"site": VOLUMES}, "label"), table)
    np.testing.assert_allclose(x, [[(2 * CT + 1024) / 4095 * 2 - 1]], atol=1e-5)
    with pytest.raises(WardsumError, match="it is a volume"):
        read(tmp_path, FLAT)
    Image.new("L", (8, 6)).save(tmp_path / "a.png")
    with pytest.raises(WardsumError, match="8-bit picture"):
        read(tmp_path / "a.png", FLAT)


@pytest.mark.parametrize(
    ("kind", "side", "stored"), [("u1", 300, 300), ("u2", 200, 200), ("u1", 1100, 1024)]
)
def test_a_draft_keeps_a_common_size_and_depth(kind, side, stored, tmp_path):
    pixels = (np.arange(side * side).reshape(side, side) % 4001).astype(kind)
    for label in LABEL.levels:
        (tmp_path / label).mkdir()
        Image.fromarray(pixels).save(tmp_path / label / "a.png", compress_level=0)
    table = drafted(tmp_path)
    assert table.schema.image == (1, stored, stored)
    assert table.schema.pixels == (Pixels(range=(0, 4096), type="int16") if kind == "u2" else None)
    if side == stored:
        np.testing.assert_array_equal(table.images[:, 0], [pixels] * 2)


def test_deep_colour_and_a_mixture_of_depths_become_8_bits_with_a_note(tmp_path):
    (tmp_path / "ill").mkdir()
    deep = (CT[:3].T + 1024).astype(np.uint16, order="C")
    (tmp_path / "ill/a.png").write_bytes(imagecodecs.png_encode(deep))
    Image.fromarray(deep[..., 0]).save(tmp_path / "ill/b.png")
    table = drafted(tmp_path)
    assert (table.schema.image, table.schema.pixels) == ((3, 8, 6), None)
    assert "16 bits for each colour" in str(table.notes)
    assert "as a screen shows them" in str(table.notes)


def test_a_draft_gives_no_patients_own_size_range_or_spacing(tmp_path):
    def schema_of(depth, side, top, step):
        values = np.linspace(-top / 9, top, depth * side * side).reshape(depth, side, side)
        image = nifti_of(values.astype("f4"), (3 * step * HEAD, step * BACK, step * LEFT))
        save_nifti(tmp_path / "ill/a.nii", image)
        table = drafted(tmp_path)
        assert (table.depths.tolist(), table.images.max()) == ([depth], np.float32(top))
        return table.schema

    schema = schema_of(37, 21, 1234.5, 0.703125)
    assert schema == schema_of(41, 23, 1876.1, 0.697266)
    assert schema.image == (1, 48, 24, 24)
    assert schema.pixels == Pixels(range=(-256, 2048), spacing=(2.1, 0.7, 0.7))
    (path := tmp_path / "schema.toml").write_text(schema.to_toml())
    assert Schema.load(path) == schema


def test_sites_may_differ_in_depth_and_range_but_not_in_spacing(tmp_path):
    save_nifti(tmp_path / "a/ill/a.nii", CT[:3] // 2)
    save_nifti(tmp_path / "b/well/a.nii", np.tile(CT, (2, 1, 1)))
    own = {site: drafted(tmp_path / site) for site in "ab"}
    task = resolve_task({site: table.schema for site, table in own.items()}, "label")
    together = load_tables([tmp_path / "a", tmp_path / "b"], keep=["label"])
    assert (own["a"].schema.image[1], task.image) == (8, together[0].schema.image)
    assert task.mismatches(own["a"].schema) == []
    np.testing.assert_array_equal(
        encode_features(task, own["a"]), encode_features(task, together[0])
    )
    for other in (HOUNSFIELD.changed(spacing=(1, 1, 1)), HOUNSFIELD.changed(unit="SUV")):
        with pytest.raises(WardsumError, match=r"its images are .* the study needs"):
            resolve_task({"a": VOLUMES, "b": VOLUMES.changed(pixels=other)}, "label")
    with pytest.raises(WardsumError, match="values from -1024 to 3071 HU"):
        resolve_task({"a": FLAT.changed(pixels=None), "b": FLAT}, "label")


@pytest.mark.parametrize("images", [CT[:, :, :5], np.stack([CT, CT]), np.stack([CT, CT]) / 8])
def test_an_npz_may_hold_deep_images_and_volumes(images, tmp_path):
    np.savez(tmp_path / "a.npz", images=images, labels=["ill"] * len(images))
    np.testing.assert_array_equal(drafted(tmp_path / "a.npz").images[:, 0], images)


@pytest.mark.parametrize("source", ["scans", "a.npz"])
def test_registering_holds_one_image_at_a_time(source, tmp_path, monkeypatch):
    images = np.zeros((60, 400, 400), np.uint8)
    images[:, 0, 0] = range(60)
    np.savez(tmp_path / "a.npz", images=images, labels=["ill"] * 60)
    (tmp_path / "scans/ill").mkdir(parents=True)
    for number, pixels in enumerate(images):
        Image.fromarray(pixels).save(tmp_path / f"scans/ill/{number:02}.bmp")
    monkeypatch.setattr(scratch, "HELD_BYTES", 0)
    (
        drafted(tmp_path / "a.npz"),
        read(tmp_path / "scans/ill/00.bmp", FLAT.changed(pixels=None)),
    )  # imports
    tracemalloc.start()
    table = drafted(tmp_path / source)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < images.nbytes / 3
    np.testing.assert_array_equal(table.images[:, 0], images)
