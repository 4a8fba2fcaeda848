"""Write a bundle. It is built and checked in a scratch folder, and appears only if every check passes."""

import copy
import json
import shutil
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors.numpy

from tbsg.data.dataset import Dataset
from tbsg.data.survey import DataFiles
from tbsg.encoders import vocabularies
from tbsg.evaluation.baselines import BASELINES_FILE
from tbsg.model.layers import ConvNeXtBlock
from tbsg.model.network import Graphs
from tbsg.model.paper.pyramid import FusionNode, PyramidLocaliser
from tbsg.training.parent import CONFIG, TRAINED_ON
from tbsg.training.run import WEIGHTS, save_weights
from tbsg_calibration.int8 import LayerReport, quantise
from tbsg_export import encoders, parity, precision_report
from tbsg_export.buckets import row_buckets
from tbsg_export.card import CARD, model_card
from tbsg_export.serving import write_serving_files
from tbsg_export.source import Source
from tbsg_export.tracing import record_examples, trace
from tbsg_runtime.backends import engines
from tbsg_runtime.backends.base import Form, Precision, Signature, precision_of
from tbsg_runtime.backends.cpu import CpuBackend
from tbsg_runtime.backends.cuda_device import CudaDevice
from tbsg_runtime.base.console import log, progress
from tbsg_runtime.base.errors import TbsgError
from tbsg_runtime.bundles import reference
from tbsg_runtime.bundles.bundle import BUNDLE, MANIFEST, TOKENISER, WORD_TOKENISER, Bundle, Manifest, graph_name
from tbsg_runtime.core.pipeline import Pipeline
from tbsg_runtime.io.storage import checksum, write_bytes, write_record
from tbsg_runtime.scene.clip_source import PHRASES_FILE

REPORT = "report.json"


def export(
    source: Source,
    folder: Path,
    precisions: Sequence[Precision] = (),
    files: DataFiles | None = None,
    tensorrt: bool | None = None,
    overwrite: bool = False,
    only: Form | None = None,
) -> dict[str, Any]:
    """Export FP32 and `precisions`, or `only` one form, and return the report.

    With `tensorrt` None, engines are built if they can be.
    """
    BUNDLE.check_free(folder, overwrite)
    precisions = [precision_of(only)] if only else ["fp32", *precisions]
    if only == "int8-cpu" and tensorrt:
        raise TbsgError("TensorRT cannot run the form int8-cpu.")
    engine_key = None if only == "int8-cpu" else _engine_key(tensorrt)
    is_rounded = set(precisions) != {"fp32"}
    calibration, held_out = (source.data(files, "int8" in precisions) if is_rounded else None) or (None, None)
    spec = source.model.spec
    if source.run and spec.confidence is None:
        log.warning("This run's scores are not calibrated: they rank moments, but are not chances.")
    plain = Graphs(source.model, source.text.encoder)
    in_pytorch = source.serve(plain)
    variants, layers = _variants(source, precisions, calibration)
    oracles = {p: source.serve(each) if p == "int8" and layers else in_pytorch for p, each in variants.items()}

    with BUNDLE.writing(folder, overwrite) as scratch, ExitStack() as stack:
        forms: list[Form] = [*precisions, "int8-cpu"] if "int8" in precisions else [*precisions]
        signatures, checksums, errors = _write_encoders(source, [only] if only == "int8-cpu" else forms, scratch)
        examples = record_examples(plain, in_pytorch, parity.case(spec, spec.row_multiple + 5, seed=0))
        for precision, name in progress([(p, name) for p in variants for name in examples], "Writing ONNX"):
            signatures[name] = trace(variants[precision], name, examples[name], scratch / graph_name(name, precision))
        _write_companions(source, scratch, oracles)
        manifest = Manifest(
            preset=source.model.config.preset,
            parameters=source.model.parameter_count,
            spec=spec,
            graphs=signatures,
            tolerances={precision: parity.TOLERANCES[precision] for precision in variants},
            files=checksums,
        )
        manifest = _seal(scratch, manifest)

        bundle, tokeniser = Bundle(scratch), source.text.tokeniser
        served = {
            precision: stack.enter_context(
                closing(Pipeline(spec, CpuBackend(bundle, precision), tokeniser, source.phrases))
            )
            for precision in variants
        }
        worst = parity.check_parity(oracles, served)
        measured = precision_report.measure(bundle, served, in_pytorch, held_out)
        report: dict[str, Any] = {"precisions": {p: {"parity": worst[p], **measured[p]} for p in variants}}
        report |= {"encoders": errors} | ({"int8_layers": list(map(asdict, layers))} if "int8" in variants else {})
        (scratch / REPORT).write_text(json.dumps(report, indent=1), encoding="utf-8")
        (scratch / CARD).write_text(model_card(source, manifest, report), encoding="utf-8")
        write_serving_files(scratch, [only] if only else forms)

        if engine_key:
            for precision, name in progress([(p, name) for p in variants for name in signatures], "Building engines"):
                target = scratch / engines.engine_name(engine_key, name, precision)
                engines.build(scratch / graph_name(name, precision), signatures[name], target, engine_key)
        _seal(scratch, manifest)
    return report


def _variants(
    source: Source, precisions: Sequence[Precision], calibration: Dataset | None
) -> tuple[dict[Precision, Graphs], list[LayerReport]]:
    """The model in each precision, and what INT8 did with its layers."""
    folded = Graphs(copy.deepcopy(source.model), source.text.encoder)
    for block in folded.model.modules():
        if isinstance(block, ConvNeXtBlock | FusionNode):
            block.fold()
    unrolled = Graphs(copy.deepcopy(folded.model), folded.text)  # INT8 is for CPUs, whose Conv is quicker.
    if isinstance(unrolled.model.localiser, PyramidLocaliser):
        unrolled.model.localiser.unroll()
    variants, layers = dict.fromkeys(precisions, unrolled), list[LayerReport]()
    if "fp16" in precisions:
        variants["fp16"] = Graphs(copy.deepcopy(unrolled.model), folded.text).to_half()
    if "int8" in precisions and source.model.spec.origin != "training-free":  # which has no data to be calibrated on
        log.info("Calibrating INT8 on %s.", "the run's data" if calibration else "the generated workload")
        variants["int8"], layers = quantise(folded, source.serve, source.sample(calibration))
    return variants, layers


def _write_encoders(
    source: Source, forms: Sequence[Form], folder: Path
) -> tuple[dict[str, Signature], dict[str, str], dict[str, dict[Form, float]]]:
    """Their signatures, their files' checksums, and how far each form is from PyTorch."""
    rows, towers = source.model.spec.rows, [encoders.text_tower(source.text)]
    is_random = source.model.config.text.encoder == "random"
    if rows.encoder and rows.reads_video:
        towers.append(encoders.image_tower(rows.encoder, is_random))
    if source.detects:
        towers += encoders.detector_towers(is_random)
        (folder / WORD_TOKENISER).write_text(vocabularies.clip(), encoding="utf-8")
    built = {tower.name: {form: tower.write(form, folder) for form in forms} for tower in towers}
    return (
        {tower.name: tower.signature for tower in towers},
        {name: value for each in built.values() for one in each.values() for name, value in one.files.items()},
        {name: {form: one.error for form, one in each.items()} for name, each in built.items()},
    )


def _engine_key(wanted: bool | None) -> str | None:
    if wanted is False:
        return None
    try:
        engines.import_library()
        return engines.engine_key(CudaDevice().name if CudaDevice.present() else None)
    except TbsgError as error:
        if wanted:
            raise
        log.info("No engines are built. %s", error)
        return None


def _write_companions(source: Source, folder: Path, oracles: dict[Precision, Pipeline]) -> None:
    """Everything but the graphs."""
    spec = source.model.spec
    (folder / TOKENISER).write_text(source.text.tokeniser.description, encoding="utf-8")
    write_record(folder / CONFIG, source.model.config)
    save_weights(source.model, folder / WEIGHTS)
    if source.phrases:
        source.phrases.save(folder / PHRASES_FILE)
    if source.run:
        shutil.copyfile(source.run.folder / BASELINES_FILE, folder / BASELINES_FILE)
        write_bytes(folder / TRAINED_ON, safetensors.numpy.save({"videos": source.run.prepared()["videos"]}))
    shortest = row_buckets(spec)[0]
    for name, rows in zip(reference.CASES, (min(shortest, 12), shortest + 3), strict=True):
        case = parity.case(spec, rows, seed=rows)
        answers = {oracle: case.answer(oracle) for oracle in set(oracles.values())}  # FP16's oracle is FP32's
        reference.save_case(folder, name, case, {precision: answers[each] for precision, each in oracles.items()})


def _seal(folder: Path, manifest: Manifest) -> Manifest:
    """Add the files that are not yet listed, and write the manifest."""
    names = (path.relative_to(folder).as_posix() for path in sorted(folder.rglob("*")) if path.is_file())
    files = {name: manifest.files.get(name) or checksum(folder / name) for name in names if name != MANIFEST}
    manifest = manifest.model_copy(update={"files": files}).sealed()
    write_record(folder / MANIFEST, manifest)
    return manifest
