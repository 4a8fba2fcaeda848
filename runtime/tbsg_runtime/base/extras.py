"""Name the extra that a missing package belongs to."""

import importlib.metadata
from collections.abc import Iterator
from contextlib import contextmanager

from tbsg_runtime.base.errors import TbsgError

SERVING = "+serving"  # ends the version of the wheel in a bundle


@contextmanager
def needing(extra: str, what: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        remedy = f"In a clone of tbsg, run: pip install '.[{extra}]'"
        if importlib.metadata.version("tbsg").endswith(SERVING):
            remedy = f"In the bundle's folder, run: pip install -r requirements-{extra}.txt"
        raise TbsgError(f"{what} needs '{error.name}', which is not installed. {remedy}") from error
