"""The sizes that each graph is padded to on a GPU."""

from tbsg.model.network import TbsgNet
from tbsg_runtime.core.spec import ModelSpec
from tbsg_runtime.scene.constructor import Layout

Bucket = dict[str, int]

BLOCKS = (8, 16, 32, 64, 96)  # a 30 s video of the paper's size takes about 55
QUERIES = (4, 32)


def row_buckets(spec: ModelSpec) -> list[int]:
    """Steps of about a half up to the window, passing through a 30 s video's length."""
    multiple = spec.row_multiple
    usual = 32 / spec.rows.time.step_s
    sizes = {
        -(-round(usual * factor) // multiple) * multiple for factor in (1 / 3, 2 / 3, 1, 1.5, 2.25, 3.5, 6, 10, 18)
    }
    return [*sorted(size for size in sizes if 0 < size < 0.9 * spec.window_rows), spec.window_rows]


def buckets(model: TbsgNet) -> dict[str, list[Bucket]]:
    rows = row_buckets(model.spec)
    sizes = [dict(zip(("points", "candidates"), model.localiser.sizes(count), strict=True)) for count in rows]
    found = {
        "video": [{"rows": count, "points": size["points"]} for count, size in zip(rows, sizes, strict=True)],
        "query": [{**size, "queries": queries} for size in sizes for queries in QUERIES],
        "probe": [{"queries": QUERIES[0]}],
    }
    if graph := model.spec.graph:
        layout = Layout.packed(graph.rules)
        # Room for every node to be seen in half its clip's frames. A denser video goes through in more calls.
        per_node = max(1.0, graph.rules.frames_per_clip / 2)
        found["scene"] = [
            {
                "blocks": blocks,
                "clips": blocks * layout.clips,
                "labels": 2 * (layout.objects + layout.relations),
                "objects": int(blocks * layout.objects * per_node),
                "relations": int(blocks * layout.relations * per_node),
            }
            for blocks in BLOCKS
        ]
    return found
