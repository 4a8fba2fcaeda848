"""An evaluation report as text."""

from typing import Any

from tbsg.evaluation.evaluate import HEADLINE
from tbsg_runtime.base.console import table

LABELS = {
    "oracle": "Oracle result: the scene graphs give the answers away, so this is not a fair score.",
    "training-free": "The training-free CLIP model, not the paper's.",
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
    return "\n\n".join(parts)
