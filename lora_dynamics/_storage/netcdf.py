"""Writing a dataset whose variables may take up to 4 GiB."""

from pathlib import Path

import xarray
from xarray.backends import ScipyDataStore

from .files import replacing


def write_netcdf(path: Path, dataset: xarray.Dataset) -> None:
    with replacing(path) as draft, draft.open("wb") as file:
        store = ScipyDataStore(file, mode="w", format="NETCDF3_64BIT")
        # A variable's size is unsigned in the format, and SciPy packs it with a sign.
        vars(store.ds)["_pack_int"] = lambda n: file.write(int(n).to_bytes(4, "big"))
        dataset.dump_to_store(store)
        store.close()
