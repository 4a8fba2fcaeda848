"""Name the extra that a missing package belongs to."""

import importlib.metadata
from collections.abc import Iterator
from contextlib import contextmanager

from tbsg_runtime.base.errors import TbsgError

SERVING = "+serving"  # ends the version of the wheel in a bundle
# Where OpenTimelineIO has no wheel, its build would otherwise take any Python on the PATH.
SETTINGS = {"timelines": "CMAKE_ARGS=-DPYBIND11_FINDPYTHON=ON "}


@contextmanager
def needing(extra: str, what: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        place, wanted = "a clone of tbsg", f"'.[{extra}]'"
        if importlib.metadata.version("tbsg").endswith(SERVING):
            place, wanted = "the bundle's folder", f"-r requirements-{extra}.txt"
        remedy = f"In {place}, run: {SETTINGS.get(extra, '')}pip install {wanted}"
        raise TbsgError(f"{what} needs '{error.name}', which is not installed. {remedy}") from error
