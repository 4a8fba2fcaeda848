"""Feature files: NumPy, HDF5 and PyTorch's, all read without torch and without running anything in them."""

from tbsg_runtime.io.features.file import (
    NUMPY_SUFFIXES,
    SUFFIXES,
    FeatureFile,
    check_row_count,
    read_features,
    read_member,
    write_features,
)
from tbsg_runtime.io.features.streams import check_row_width, check_rows, check_time, check_width, join_streams

__all__ = [
    "NUMPY_SUFFIXES",
    "SUFFIXES",
    "FeatureFile",
    "check_row_count",
    "check_row_width",
    "check_rows",
    "check_time",
    "check_width",
    "join_streams",
    "read_features",
    "read_member",
    "write_features",
]
