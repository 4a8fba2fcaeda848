"""How much of what `fast` has learnt is kept, and whether that beats the model that it started from."""

import copy

import torch

from tbsg.data.dataset import Dataset
from tbsg.evaluation import metrics
from tbsg.evaluation.predictions import predict
from tbsg.model.network import TbsgNet
from tbsg.training.run import Run
from tbsg_runtime.base.console import log

HALF_TRUSTED = 150  # annotations


def trusted(model: TbsgNet, run: Run, annotations: int) -> TbsgNet:
    """A model moves away from `zero-shot`, or from the run that it fine-tunes, only as far as its data bears."""
    if not model.spec.spans:
        return model
    share, model = annotations**3 / (annotations**3 + HALF_TRUSTED**3), copy.deepcopy(model)
    if run.record.fine_tunes:
        with torch.no_grad():
            for ours, theirs in zip(model.parameters(), run.initial_model().parameters(), strict=True):
                ours.lerp_(theirs.to(ours.device), 1 - share)
    trust = model.localiser.get_buffer("trust")
    trust += (1 - trust) * share
    model.spec = model.spec.model_copy(update={"confidence": model.localiser.confidence})
    return model


def compare(run: Run, validation: Dataset) -> None:
    """Say how the finished run does beside its own start, where that is a model in its own right."""
    if not (run.record.spec.spans or run.record.fine_tunes):
        return
    if not validation.queries:
        log.info("No video is held out, so the trained model is not compared with the untrained one.")
        return
    embeddings = run.text.embed_queries(validation.queries)
    models = (run.initial_model(), run.model())
    scores = [metrics.score(predict(run.pipeline(each), validation, embeddings), validation.queries) for each in models]
    before, after = (", ".join(f"{name} {each[name]:.1f}" for name in ("R1@0.5", "R1@0.7", "mIoU")) for each in scores)
    start = "Before fine-tuning" if run.record.fine_tunes else "Untrained, as zero-shot"
    log.info("On %d held-out queries. %s: %s. Trained: %s.", len(validation.queries), start, before, after)
