"""The runtime's library, with the built-in bundle and the extractors that need torch."""

from tbsg.retriever import Retriever
from tbsg_runtime.library import library


class Library(library.Library):
    """Videos that are encoded once and searched together. One library can be shared between threads.

        with Library("library", "zero-shot", create=True) as library:
            library.index("videos")
        with Library("library") as library:
            hits = library.search("person opens the door", top_k=10)

    `location` is a folder or an object-store URI. The library remembers its bundle, so name one only to create the
    library or if the bundle has moved. `backend`, `precision` and `threads` are as for `Retriever`.
    Each search sees what other processes have indexed so far.
    """

    _retriever_type = Retriever
