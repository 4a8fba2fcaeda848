"""Find a library's model, and bring the library into line with it."""

import os
from collections.abc import Iterable
from pathlib import Path

from tbsg_runtime.base.console import log
from tbsg_runtime.base.errors import TbsgError
from tbsg_runtime.bundles.built_in import is_built_in, resolve
from tbsg_runtime.bundles.bundle import MANIFEST, Bundle
from tbsg_runtime.bundles.retriever import Retriever
from tbsg_runtime.library import encoding, version_1
from tbsg_runtime.library.records import Layout, StoreError, model_identity
from tbsg_runtime.library.store import Store
from tbsg_runtime.library.tables import About


def choose_bundle(
    store: Store, bundle: Path | str | None, backbone: str | None, features: Iterable[Path], switch: bool
) -> Path | str:
    """The bundle named, or else the recorded one. A bare `zero-shot` is for the library's own encoder."""
    if store.is_new:
        assert bundle
        return resolve(bundle, backbone, features=features)
    about = version_1.described(store.about)
    if bundle and is_built_in(bundle) and not (about.training_free or switch):
        raise _another_model(store, bundle)
    known = about.rows.encoder.backbone if about.rows and about.rows.encoder else None
    if switch and about.format_version == 1 and not about.training_free:
        raise TbsgError(
            f"The library {store.location} is from a release that kept no rows. "
            "Index its folders again with its own bundle first."
        )
    return resolve(bundle or _recorded_bundle(store, about), backbone, known=known)


def _recorded_bundle(store: Store, about: About) -> Path | str:
    if about.built_in:
        return about.bundles[0]
    found = [path for place in about.bundles if ((path := Path(store.folder or "", place)) / MANIFEST).is_file()]
    if not found:
        raise TbsgError(
            f"The library {store.location} was made with the bundle {about.bundles[-1]}, which is not there now. "
            "Name its new place, or a new export of the same run, with --bundle."
        )
    same = (path for path in found if model_identity(Bundle(path)) == about.model)
    return Path(os.path.normpath(next(same, found[0])))


def _another_model(store: Store, bundle: Path | str) -> TbsgError:
    return TbsgError(
        f"The library {store.location} holds encodings from another model than the one now in {bundle}. "
        f"It was made with {store.about.bundles[-1]}. Use an export of that run, or move the library to this model: "
        f"tbsg switch {store.location} {bundle}"
    )


def align(store: Store, retriever: Retriever, name: Path | str, switch: bool, record: bool) -> None:
    """Afterwards the library has this model's encodings, in today's format. With `record`, it remembers the bundle."""
    about = About.of(retriever.bundle, name, store.location)
    if store.is_new:
        store.create(about, Layout.of(retriever.bundle))
    if store.about.format_version == 1 or store.about.model != about.model:
        _check_model(store, about, name, switch)
        try:
            _update(store, retriever, about, name, switch)
        except StoreError as error:
            if switch or record:
                raise
            log.warning("%s It is brought up to date in a temporary folder, each time that it is opened.", error)
            store.work_privately()
            _update(store, retriever, about, name, switch)
    if switch or record:
        store.record(about)


def _check_model(store: Store, about: About, name: Path | str, switch: bool) -> None:
    """Any training-free model of its encoder will do for a training-free library, as it has nothing learnt to lose."""
    ours = version_1.described(store.about)
    if not (switch or ours.model == about.model or (ours.training_free and about.training_free)):
        raise _another_model(store, name)


def _update(store: Store, retriever: Retriever, about: About, name: Path | str, switch: bool) -> None:
    with store.writing():
        store.reload()  # Another process may have done it while this one waited.
        _check_model(store, about, name, switch)
        if store.about.format_version == 1:
            version_1.upgrade(store, retriever.bundle)
        if store.about.model != about.model:
            encoding.switch(store, retriever, about)
