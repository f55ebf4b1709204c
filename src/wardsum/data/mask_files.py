"""A mask on a schema's grid, written on the grid of the scan that it is for."""

import gzip
import io
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wardsum.data.geometry import Geometry, nearest
from wardsum.data.schema import Mask


def on_own_grid(places: NDArray[Any], geometry: Geometry) -> NDArray[Any]:
    """A row of `Table.masks` or the like, without its padding and with the source's own axes."""
    filled = places.reshape(-1, *places.shape[-2:])[geometry.box]
    return geometry.turn.undone(nearest(filled, geometry.sides))


def mask_file(places: NDArray[Any], geometry: Geometry, mask: Mask) -> bytes:
    """A file of the kind that `geometry.suffix` names, in which each level has its value."""
    values = np.array(mask.values, np.min_scalar_type(max(mask.values)))
    voxels = values[on_own_grid(places, geometry)]
    if geometry.suffix == ".png":
        from PIL import Image

        Image.fromarray(np.ascontiguousarray(voxels[..., 0].T)).save(file := io.BytesIO(), "PNG")
        return file.getvalue()
    return gzip.compress(_nifti(voxels, geometry), compresslevel=3, mtime=0)


def _nifti(voxels: NDArray[Any], geometry: Geometry) -> bytes:
    """Of the source's header, only the geometry is passed on."""
    import nibabel

    kind: Any = nibabel.Nifti1Image
    if (source := geometry.header) is None:
        image = kind(voxels, geometry.affine)
        image.set_sform(geometry.affine, "scanner")
        image.header.set_xyzt_units("mm")
    else:
        image = kind(voxels.reshape(source.get_data_shape()[:3]), geometry.affine)
        image.set_qform(*source.get_qform(coded=True))
        image.set_sform(*source.get_sform(coded=True))
        image.header.set_xyzt_units(source.get_xyzt_units()[0])
    return bytes(image.to_bytes())
