"""An evaluation report as text."""

from typing import Any

from tbsg.evaluation.evaluate import HEADLINE
from tbsg_runtime.base.console import table

LABELS = {
    "oracle": "Oracle result: the scene graphs give the answers away, so this is not a fair score.",
    "training-free": "The training-free model, not the paper's.",
}


def render(result: dict[str, Any]) -> str:
    rows = [
        [name, f"{result[name]:.2f}", f"{low:.1f} to {high:.1f}"] for name, (low, high) in result["intervals"].items()
    ]
    parts = [table([f"{result['queries']} queries", "%", "95% interval"], rows)]
    if result.get("model") in LABELS:
        parts.insert(0, LABELS[result["model"]])

    def headline(scores: dict[str, float]) -> list[str]:
        return [f"{scores[metric]:.1f}" for metric in HEADLINE]

    rows = [[name, str(scores["queries"]), *headline(scores)] for name, scores in result["by_length"].items()]
    parts.append(table(["moment length", "queries", *HEADLINE], rows))
    if "baselines" in result:
        rows = [[name, *headline(scores)] for name, scores in {"this model": result, **result["baselines"]}.items()]
        parts.append(table(["beside the baselines", *HEADLINE], rows))
    if result.get("worst"):
        parts.append(
            table(["worst queries", "video", "truth, s", "found, s", "IoU"], list(map(_worst, result["worst"])))
        )
    return "\n\n".join(parts)


def _worst(entry: dict[str, Any]) -> list[str]:
    def spans(each: list[list[float]]) -> str:
        return ", ".join(f"{span[0]:.1f} to {span[1]:.1f}" for span in each[:3]) + " and more" * (len(each) > 3)

    found = spans([entry["found"]]) if entry["found"] else "nothing"
    return [entry["query"], entry["video"], spans(entry["truth"]), found, f"{entry['iou']:.2f}"]
