"""A bundle's model card, for whoever receives it. It names no folder of the machine that made it."""

import json
import re
from typing import Any

from tbsg.training.run import METRICS, Run
from tbsg_export import precision_report
from tbsg_export.source import Source
from tbsg_runtime.bundles.bundle import Manifest
from tbsg_runtime.core.encoder import CLIP, SIGLIP2, Encoder

CARD = "MODEL_CARD.md"
LICENCES = {SIGLIP2.name: "Apache 2.0, by Google", CLIP.name: "MIT, by OpenAI"}
# R@1 at IoU 0.5 on edited and on unedited footage, from `benchmarks.accuracy`. A test keeps it equal to the manual's.
ZERO_SHOT_ACCURACY = {SIGLIP2.name: (81.5, 54.8), CLIP.name: (68.1, 46.6)}
SCORES = ("R1@0.5", "R1@0.7", "mIoU")


def model_card(source: Source, manifest: Manifest, report: dict[str, Any]) -> str:
    about = f"`{manifest.preset}`, with {manifest.parameters:,} parameters of its own"
    sections = {
        "Parts and licences": _parts(manifest),
        "Training data": _data(source),
        "Accuracy": _accuracy(source),
        "Limits": _limits(manifest),
    }
    return "\n\n".join(
        [
            f"# Model card\n\nA tbsg model, which finds the moment in a video that a sentence describes: {about}.",
            *(f"## {title}\n\n" + "\n".join(f"- {line}" for line in lines) for title, lines in sections.items()),
            "## Precisions\n\nAs checked at export, and timed on that machine's CPU.",
            precision_report.render(report["precisions"]) + "\n",
        ]
    )


def _licence(encoder: Encoder) -> str:
    return f"open_clip's `{encoder.name}`. Licence: {LICENCES.get(encoder.name, 'not known here; see its own card')}."


def _parts(manifest: Manifest) -> list[str]:
    spec = manifest.spec
    others = {"glove": "the trainer's own word vectors, under their licence.", "random": "random weights."}
    lines = [f"Text encoder: {others.get(spec.text) or _licence(spec.text_encoder)}"]
    if spec.rows.encoder and "image" in manifest.graphs:
        lines.append(f"Image encoder: {_licence(spec.rows.encoder)}")
    else:
        lines.append(f"No image encoder: it takes `{spec.rows.backbone}` features, {spec.rows.width} wide.")
    if "detector" in manifest.graphs:
        lines.append("Detector: `google/owlvit-base-patch32`. Licence: Apache 2.0, by Google.")
    lines.append(f"Scene graphs: from the `{spec.graph.source}` source." if spec.graph else "It uses no scene graph.")
    return [*lines, "The code in `wheels/` is tbsg's, under the MIT licence."]


def _data(source: Source) -> list[str]:
    if source.model.spec.origin == "untrained":
        return ["None. The weights are random, for sizing hardware."]
    if source.run is None:
        return ["None. About 70 constants were fitted on parts of MSR-VTT and Charades-STA, and on other footage."]
    record, count = source.run.record, len(source.run.prepared()["videos"])
    if record.data is None:
        return [f"{count:,} videos of tbsg's synthetic sample, which is not real video."]
    names = ", ".join("`" + re.sub(r"[`\s]", " ", path.name) + "`" for path in record.data.annotations)
    return [
        f"{count:,} videos, annotated in {names}. The terms of that data may bind this model too.",
        *["It was fine-tuned from another model, whose data is not listed here."] * record.fine_tunes,
    ]


def _accuracy(source: Source) -> list[str]:
    spec, own = source.model.spec, "Measure it on your own footage with `tbsg eval`."
    if source.run and (epoch := _kept_epoch(source.run)).get("queries"):
        scores = ", ".join(f"{name} {epoch[name]:.1f}" for name in SCORES)
        return [f"On {epoch['queries']:,} queries, from videos of that data which were held out: {scores}.", own]
    if spec.origin == "training-free" and spec.text != "random" and spec.text_encoder.name in ZERO_SHOT_ACCURACY:
        edited, unedited = ZERO_SHOT_ACCURACY[spec.text_encoder.name]
        caveat = "Both sets are small and model-labelled, and the constants were fitted on them."
        return [f"R1@0.5 is {edited} on edited clips, and {unedited} on unedited footage. {caveat}", own]
    return ["Not measured on held-out videos.", own]


def _kept_epoch(run: Run) -> dict[str, Any]:
    path = run.folder / METRICS
    epochs = [json.loads(line) for line in path.read_bytes().splitlines()] if path.is_file() else [{}]
    return epochs[-1] if run.record.config.train.keep == "last" else max(epochs, key=lambda x: x.get("mIoU", 0))


def _limits(manifest: Manifest) -> list[str]:
    spec = manifest.spec
    lines = [
        f"It sees one row of features every {spec.rows.time.step_s:.3g} s, so quick actions and small things are missed"
        " most. It shares its encoder's biases, and is not for identifying people.",
        f"A sentence has at most {spec.text_encoder.context - 2} tokens.",
    ]
    if spec.confidence is None:
        lines.append("Its scores rank moments, but are not chances.")
    if spec.origin == "oracle":
        lines.append("Its training graphs gave the answers away, so its accuracy does not carry over.")
    return lines
