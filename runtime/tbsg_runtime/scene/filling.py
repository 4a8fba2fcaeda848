"""The constructor's loop over clips, compiled by Numba. `constructor.Clips` says what it writes."""

import numpy as np
from numba import literal_unroll

from tbsg_runtime.base.compiling import compiled, inlined

LAST_ROW = 2**32 - 1  # A detection's merit is its score's bits, then this less its row, so the earlier one wins a tie.
BITS, LABEL = 12, 2**12 - 1  # A node's key is its label, or its triplet's three labels side by side.
WEAK = -1  # the key of a detection under its threshold
SCATTER = 0x61C8864680B583EB  # spreads keys over a hash table
# A node's columns. From the last on, they hold its best detection's merit in each frame, or 0.
KEY, TAKEN, STRENGTH, SLOT, FRAMES, MERITS = range(6)

Columns = tuple[np.ndarray, ...]


@compiled
def _frame_starts(frame: np.ndarray, frames: int, width: int) -> tuple[np.ndarray, int]:
    """Each frame's first detection, and the most detections that a clip can have."""
    starts, most = np.zeros(frames + width + 1, np.int64), 0
    for row in range(len(frame)):
        starts[frame[row] + 1] = row + 1
    for index in range(1, len(starts)):
        starts[index] = max(starts[index], starts[index - 1])
        most = max(most, starts[index] - starts[max(0, index - width)])
    return starts, most


@inlined
def _merge(detections: Columns, starts: np.ndarray, first: int, nodes: np.ndarray, seen: np.ndarray) -> int:
    """A row of the hash table `nodes` for each key in the clip from frame `first`. Lists them, and returns how many."""
    (keys, frame, score), count, mask = detections, 0, len(nodes) - 1
    for row in range(starts[first], starts[first + nodes.shape[1] - MERITS]):
        key = keys[row]
        if key == WEAK:
            continue
        node = key * SCATTER >> 32 & mask
        while (nodes[node, KEY] ^ key) * nodes[node, TAKEN]:  # One test: two would be guessed wrong half the time.
            node = node + 1 & mask
        column, merit = MERITS + frame[row] - first, np.int64(score[row]) << 32 | LAST_ROW - row
        best, taken = max(nodes[node, column], merit), nodes[node, TAKEN]
        nodes[node, KEY], nodes[node, TAKEN], nodes[node, column], seen[count] = key, 1, best, node
        count += 1 - taken
    for index in range(count):
        node, frames, best = seen[index], 0, 0
        for column in range(MERITS, nodes.shape[1]):
            frames, best = frames + (nodes[node, column] > 0), max(best, nodes[node, column])
        nodes[node, FRAMES], nodes[node, STRENGTH] = frames, best >> 32
    return count


@inlined
def _forget(nodes: np.ndarray, seen: np.ndarray, count: int) -> None:
    for index in range(count):
        for column in range(nodes.shape[1]):
            nodes[seen[index], column] = 0


@inlined
def _outranks(nodes: np.ndarray, one: int, other: int) -> bool:
    ours = nodes[one, FRAMES] << 32 | nodes[one, STRENGTH]
    theirs = nodes[other, FRAMES] << 32 | nodes[other, STRENGTH]
    return ours > theirs or (ours == theirs and nodes[one, KEY] < nodes[other, KEY])


@inlined
def _within_cap(nodes: np.ndarray, kept: np.ndarray, count: int, cap: int) -> int:
    """Move the longest-lasting of `kept`, then the most confident, to its start. Returns how many stay."""
    for index in range(count * (count > cap)):
        node, place = kept[index], min(index, cap)
        while place and _outranks(nodes, node, kept[place - 1]):
            kept[place] = kept[place - 1]
            place -= 1
        kept[place] = node
    return min(count, cap)


@inlined
def _write(nodes: np.ndarray, kept: np.ndarray, count: int, at: tuple, slots: np.ndarray, out: Columns) -> None:
    """In the order of their keys. `at` is a block, its first free slot and the clip's place; `slots` is scratch."""
    (block, free, place), (clip, rows, weights) = at, out
    for index in range(count):
        slots[index] = nodes[kept[index], KEY]
    for index in range(count):
        node, slot = kept[index], free
        for other in range(count):
            slot += slots[other] < slots[index]
        nodes[node, SLOT], clip[block, slot], share = slot, place, np.float32(1) / np.float32(nodes[node, FRAMES])
        for frame in range(rows.shape[2]):
            merit = nodes[node, MERITS + frame]
            rows[block, slot, frame] = (LAST_ROW - (merit & LAST_ROW)) * (merit > 0)
            weights[block, slot, frame] = share * (merit > 0)


@compiled
def _clear(arrays: Columns) -> None:
    for array in literal_unroll(arrays):
        flat = array.ravel()
        for index in range(len(flat)):
            flat[index] = 0


@compiled
def fill(
    times_s: np.ndarray,
    centres_s: np.ndarray,
    objects: Columns,
    relations: Columns,
    thresholds: tuple[float, float],
    sizes: tuple[int, int, int],
    span_per_frame: float,
    out: Columns,
    first_clip: np.ndarray,
    clip_index: np.ndarray,
) -> tuple[int, int, int]:
    """Returns how many blocks it filled, or -1 if `out` has too few; then how many detections of each kind it used."""
    object_frame, object_label, object_score = objects
    relation_frame, subject, predicate, target, relation_score = relations
    max_objects, max_relations, clips_per_block = sizes
    object_labels, object_clip, object_rows, object_weights = out[:4]
    relation_labels, relation_clip, relation_rows, relation_weights, ends, span = out[4:]
    width = object_rows.shape[2]
    _clear(out)

    object_keys, relation_keys = np.empty(len(object_label), np.int64), np.empty(len(predicate), np.int64)
    for row in range(len(object_keys)):
        object_keys[row] = object_label[row] if object_score[row] >= np.float32(thresholds[0]) else WEAK
    for row in range(len(relation_keys)):
        key = (object_keys[subject[row]] << BITS | predicate[row]) << BITS | object_keys[target[row]]
        relation_keys[row] = key if key >= 0 and relation_score[row] >= np.float32(thresholds[1]) else WEAK
    seen_objects = object_keys, object_frame, object_score.view(np.int32)  # Scores are in the order of their bits.
    seen_relations = relation_keys, relation_frame, relation_score.view(np.int32)
    object_starts, most_objects = _frame_starts(object_frame, len(times_s), width)
    relation_starts, most_relations = _frame_starts(relation_frame, len(times_s), width)

    most, size = max(most_objects, most_relations) + 1, 256
    while size < 2 * most:
        size *= 2
    things, links = np.zeros((size, MERITS + width), np.int64), np.zeros((size, MERITS + width), np.int64)
    all_things, all_links, kept_things, kept_links, slots = [np.empty(most, np.int64) for _ in range(5)]
    slot_of = np.zeros(LABEL + 1, np.int32)  # a label's object, from 1

    block, place, free_object, free_relation = -1, clips_per_block, 0, 0
    first = used_objects = used_relations = 0
    for clip in range(len(centres_s)):
        while first + width < len(times_s) and (times_s[first] + times_s[first + width]) / 2 < centres_s[clip]:
            first += 1
        seen_things = _merge(seen_objects, object_starts, first, things, all_things)
        for index in range(seen_things):
            kept_things[index] = all_things[index]
        thing_count = _within_cap(things, kept_things, seen_things, max_objects)
        for index in range(thing_count):
            slot_of[things[kept_things[index], KEY]] = 1

        seen_links, link_count = _merge(seen_relations, relation_starts, first, links, all_links), 0
        for index in range(seen_links):  # those whose two objects both survived the cap
            node = kept_links[link_count] = all_links[index]
            link_count += slot_of[links[node, KEY] >> 2 * BITS] & slot_of[links[node, KEY] & LABEL]
        link_count = _within_cap(links, kept_links, link_count, max_relations)

        is_full = free_object + thing_count > object_clip.shape[1] or free_relation + link_count > span.shape[1]
        if is_full or place == clips_per_block:
            block, place, free_object, free_relation = block + 1, 0, 0, 0
            if block == len(span):
                return -1, 0, 0
            first_clip[block] = clip
        clip_index[clip], place = block * clips_per_block + place, place + 1

        at = block, free_object, place
        _write(things, kept_things, thing_count, at, slots, (object_clip, object_rows, object_weights))
        for index in range(thing_count):
            node = kept_things[index]
            key, slot = things[node, KEY], things[node, SLOT]
            object_labels[block, slot], slot_of[key] = key, slot + 1
            used_objects += things[node, FRAMES]
        at = block, free_relation, place
        _write(links, kept_links, link_count, at, slots, (relation_clip, relation_rows, relation_weights))
        for index in range(link_count):
            node = kept_links[index]
            key, slot = links[node, KEY], links[node, SLOT]
            relation_labels[block, slot], span[block, slot] = key >> BITS & LABEL, links[node, FRAMES] * span_per_frame
            ends[block, slot, 0], ends[block, slot, 1] = slot_of[key >> 2 * BITS], slot_of[key & LABEL]
            used_relations += links[node, FRAMES]

        free_object, free_relation = free_object + thing_count, free_relation + link_count
        for index in range(thing_count):
            slot_of[things[kept_things[index], KEY]] = 0
        _forget(things, all_things, seen_things)
        _forget(links, all_links, seen_links)
    first_clip[block + 1] = len(centres_s)
    return block + 1, used_objects, used_relations
