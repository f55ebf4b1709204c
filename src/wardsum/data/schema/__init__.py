"""What a dataset declares in public, and how one site's file maps onto it."""

from wardsum.data.schema.columns import (
    MAX_COLUMNS,
    MAX_LEVELS,
    Bound,
    Column,
    Schema,
)
from wardsum.data.schema.imaging import ImageShape, Imaging, Mask, Pixels, describe_image
from wardsum.data.schema.mapping import ColumnMapping, Mapping
from wardsum.data.schema.names import (
    MAX_NAME,
    Level,
    Name,
    Spelling,
    as_number,
    find_name,
    listed,
    name_finder,
    name_key,
    repeated,
    spelled,
)
from wardsum.data.schema.toml_files import VERSION

__all__ = [
    "MAX_COLUMNS",
    "MAX_LEVELS",
    "MAX_NAME",
    "VERSION",
    "Bound",
    "Column",
    "ColumnMapping",
    "ImageShape",
    "Imaging",
    "Level",
    "Mapping",
    "Mask",
    "Name",
    "Pixels",
    "Schema",
    "Spelling",
    "as_number",
    "describe_image",
    "find_name",
    "listed",
    "name_finder",
    "name_key",
    "repeated",
    "spelled",
]
