"""netCDF's C library seeks and reads through one descriptor, which no Python object holds."""

import netCDF4
import numpy as np
import pytest

from resilient_loader import DataLoader
from tests.support.faults import Indexed


@pytest.mark.parametrize("mode", ["r", "r+"])
@pytest.mark.parametrize("file_format", ["NETCDF3_64BIT_OFFSET", "NETCDF4"])
def test_workers_read_their_own_rows(file_format, mode, tmp_path):
    rows = np.arange(300 * 20_000, dtype=np.int32).reshape(300, -1)
    with netCDF4.Dataset(tmp_path / "a.nc", "w", format=file_format) as file:
        file.createDimension("row", rows.shape[0])
        file.createDimension("column", rows.shape[1])
        file.createVariable("x", "i4", ("row", "column"))[:] = rows
    with netCDF4.Dataset(tmp_path / "a.nc", mode) as file:
        file["x"][-1]  # This leaves the offset at the end.
        batches = DataLoader(Indexed(1500, lambda index: np.asarray(file["x"][index % 300])), 50, num_workers=3)
        assert np.array_equal(np.concatenate(list(batches)), np.tile(rows, (5, 1)))
