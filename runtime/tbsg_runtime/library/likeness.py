"""The cosine of one vector with a library's rows: estimated for every window, and read exactly where it matters."""

import threading
from collections.abc import Iterable, Sequence
from weakref import WeakKeyDictionary

import numpy as np

from tbsg_runtime.base.threads import spread
from tbsg_runtime.bundles.retriever import Retriever
from tbsg_runtime.core.arrays import unit_rows
from tbsg_runtime.library import row_codes
from tbsg_runtime.library.catalogue import Block, Catalogue
from tbsg_runtime.library.row_codes import Probe, RowCodes

LOUD = 1e5  # The codes take from each product what a row has with any sentence. Beside so long a probe, that vanishes.
SAMPLED = 48
_made: WeakKeyDictionary[Retriever, dict[tuple[tuple[str, int], ...], RowCodes]] = WeakKeyDictionary()
_making = threading.Lock()


def estimates(retriever: Retriever, catalogue: Catalogue, unit: np.ndarray) -> np.ndarray:
    """For each window, about the cosine of its best row."""
    blocks, probe = catalogue.blocks(retriever.cores), Probe.of(LOUD * unit)
    codes = [block.codes for block in blocks if block.codes] or _own_codes(retriever, catalogue, blocks)
    return np.concatenate(spread(lambda each: each.matches(probe)[1], codes, retriever.cores)) / LOUD


def mean_row(retriever: Retriever, catalogue: Catalogue) -> np.ndarray:
    """At unit length each, of one row from each of some windows that are spread over the library."""
    chosen = np.unique(np.linspace(0, len(catalogue.ids) - 1, SAMPLED).astype(int)).tolist()
    middles = [(catalogue.footage(row), sum(catalogue.windows[row][:2]) // 2) for row in chosen]
    rows = catalogue.archive.rows([(footage, at, at + 1) for footage, at in middles if footage.row_count])
    return unit_rows(np.concatenate(rows)[:, retriever.spec.rows.shared_columns]).mean(axis=0) if rows else np.zeros(1)


def _own_codes(retriever: Retriever, catalogue: Catalogue, blocks: Sequence[Block]) -> list[RowCodes]:
    """A model that does not probe rows stores no codes of them. They are made at first use, and kept in memory."""
    columns, windows = retriever.spec.rows.shared_columns, catalogue.windows
    assert columns

    def make(block: Block) -> RowCodes:
        wanted = [(catalogue.footage(row), windows[row].first, windows[row].last) for row in block.rows]
        kept = iter(catalogue.archive.rows([each for each in wanted if each[0].row_count]))
        nothing = np.zeros((1, width := columns.stop - columns.start), np.float32)
        units = (unit_rows(next(kept)[:, columns]) if footage.row_count else nothing for footage, *_ in wanted)
        return RowCodes.of([row_codes.encode(each, np.zeros(len(each))) for each in units], width)

    keys = [tuple((catalogue.footage(row).content, windows[row].first) for row in block.rows) for block in blocks]
    with _making:
        earlier, pairs = _made.get(retriever, {}), list(zip(keys, blocks, strict=True))
        codes = spread(lambda pair: earlier.get(pair[0]) or make(pair[1]), pairs, retriever.cores)
        _made[retriever] = dict(zip(keys, codes, strict=True))
    return codes


class Cosines(dict[str, np.ndarray]):
    """By video's id, one for each of its feature rows. Those that have not been read are NaN."""

    def __init__(self, catalogue: Catalogue, unit: np.ndarray) -> None:
        self._catalogue, self._unit, self._read = catalogue, unit, set[int]()

    def __missing__(self, id: str) -> np.ndarray:
        return self.setdefault(id, np.full(self._catalogue.entries[id].footage.row_count or 0, np.nan, np.float32))

    def read(self, windows: Iterable[int]) -> None:
        catalogue = self._catalogue
        if new := sorted(row for row in set(windows) - self._read if catalogue.footage(row).row_count):
            for row, found in zip(new, catalogue.cosines(new, [slice(None)] * len(new), self._unit), strict=True):
                self[catalogue.ids[row]][catalogue.windows[row].first : catalogue.windows[row].last] = found
            self._read.update(new)

    def read_between(self, id: str, first: int, last: int) -> None:
        windows = self._catalogue.windows
        self.read(row for row in self._catalogue.rows[id] if windows[row].first <= last and first < windows[row].last)
