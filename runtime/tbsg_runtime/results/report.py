"""One self-contained page that shows why each moment was found."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from jinja2 import Environment

from tbsg_runtime.core.pipeline import EncodedVideo, Pipeline
from tbsg_runtime.io.storage import write_bytes
from tbsg_runtime.io.video.frames import Frames
from tbsg_runtime.io.video.thumbnail import thumbnail
from tbsg_runtime.results.hits import Hit
from tbsg_runtime.results.occurrences import timeline
from tbsg_runtime.scene.triplets import boxed_triplets

MARK = "<!-- tbsg report -->"
THUMBNAILS_AT = (0.1, 0.5, 0.9)

PAGE = (
    """<!doctype html>"""
    + MARK
    + """
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>Moments in {{ video }}</title>
<style>
body { font: 16px/1.4 system-ui, sans-serif; max-width: 60rem; margin: 2rem auto; padding: 0 1rem; color: #1c2430 }
h1, h2 { overflow-wrap: anywhere } h2 { margin-top: 2.5rem } h3 { margin-bottom: .4rem }
svg { width: 100%; height: 110px; background: #f2f4f7; display: block } .quiet { color: #56606e }
.axis { display: flex; justify-content: space-between } img { width: 32%; margin-right: 1%; border-radius: 4px }
td, th { text-align: left; padding: .1rem 1.5rem .1rem 0 }
</style>
<h1>{{ video }}</h1>
<p class="quiet">{{ model }}.
{% if calibrated %}A picture's score is the estimated chance that the moment is right.{% endif %}</p>
{% for answer in answers %}
<h2>“{{ answer.query }}”</h2>
<svg viewBox="0 0 1000 100" preserveAspectRatio="none" role="img" aria-label="Score along the timeline">
{% for m in answer.moments %}<rect x="{{ 1000 * m.start / duration_s }}"
 width="{{ 1000 * (m.end - m.start) / duration_s }}" height="100" fill="#ffd98a" stroke="#fff"/>{% endfor %}
<polygon points="0,100 {{ answer.curve }} 1000,100" fill="#2f6fde" fill-opacity=".55"/></svg>
<div class="axis quiet"><span>0 s</span>
<span>score, up to {{ "%.2f" % top }}</span><span>{{ "%.1f" % duration_s }} s</span></div>
{% for m in answer.moments %}
<h3>{{ "%.1f to %.1f s" % (m.start, m.end) }} <span class="quiet">score {{ "%.2f" % m.score }}</span></h3>
{% if m.words %}<p>{{ "Seen, and said" if m.matched == "both" else "Said" }}: <q>{{ m.words }}</q></p>{% endif %}
{% for at_s, data in m.pictures %}<img alt="The frame at {{ '%.1f' % at_s }} s" src="data:image/jpeg;base64,{{ data }}">
{%- endfor %}
{% if m.triplets %}<table><tr><th>In the scene graph</th><th>When</th></tr>
{% for each in m.triplets %}<tr><td>{{ each.words }}</td><td>
{%- for start, end in each.spans %}{{ "%.1f to %.1f s" % (start, end) }}{{ ", " if not loop.last }}{% endfor -%}
</td></tr>{% endfor %}
</table>{% endif %}
{% else %}<p>Nothing matches.</p>{% endfor %}
{% endfor %}
</html>
"""
)


@dataclass(frozen=True)
class Answer:
    query: str
    hits: list[Hit]
    is_visual: bool  # If not, only speech was searched.


def _thumbnails(frames: Frames, moment: Hit) -> list[tuple[float, str]]:
    times_s = (moment.start + share * (moment.end - moment.start) for share in THUMBNAILS_AT)
    return [(at_s, base64.b64encode(thumbnail(frames.path, at_s)).decode()) for at_s in times_s]


def write_report(
    path: Path,
    name: str,
    model: str,
    pipeline: Pipeline,
    video: EncodedVideo,
    answers: Sequence[Answer],
    frames: Frames | None,
) -> None:
    """With no `frames`, as for a feature file, there are no thumbnails."""
    curves = [timeline(pipeline, video, each.query) if each.is_visual else np.zeros(1) for each in answers]
    top = min(1.0, max(0.2, *(1.1 * curve.max() for curve in curves)))
    shown = [
        {
            "query": answer.query,
            "curve": " ".join(f"{x},{100 - 100 * y / top:.1f}" for x, y in enumerate(curve)),
            "moments": [
                {
                    **moment.as_json(answer.query),
                    "pictures": _thumbnails(frames, moment) if frames else [],
                    "triplets": boxed_triplets(video.graph, moment.start, moment.end) if video.graph else [],
                }
                for moment in answer.hits
            ],
        }
        for answer, curve in zip(answers, curves, strict=True)
    ]
    page = Environment(autoescape=True).from_string(PAGE)
    calibrated = pipeline.spec.confidence is not None
    text = page.render(
        top=top, calibrated=calibrated, video=name, model=model, duration_s=video.duration_s, answers=shown
    )
    write_bytes(path, text.encode(errors="replace"))
