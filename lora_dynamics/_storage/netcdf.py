"""Writing a dataset whose variables may take up to 4 GiB."""

from pathlib import Path
from typing import TYPE_CHECKING

from .files import replacing, stamp

if TYPE_CHECKING:
    import xarray

FORMAT_VERSION = 1


def write_dataset(path: Path, dataset: "xarray.Dataset") -> None:
    """A dataset that has a format version, as a sweep does, keeps it."""
    from xarray.backends import ScipyDataStore  # Slow, and most commands need none.

    dataset = dataset.assign_attrs(stamp(FORMAT_VERSION) | dataset.attrs)
    with replacing(path) as draft, draft.open("wb") as file:
        store = ScipyDataStore(file, mode="w", format="NETCDF3_64BIT")
        # A variable's size is unsigned in the format, and SciPy packs it with a sign.
        vars(store.ds)["_pack_int"] = lambda n: file.write(int(n).to_bytes(4, "big"))
        dataset.dump_to_store(store)
        store.close()
