// The chosen moment: its ends, its sentence and verdict, and ways to take it away.
import { NO_MOMENT, go, note, placeOf, search } from "./address.js";
import { isCollected, toggleCollected } from "./collection.js";
import { $, clock, isSameSpan, latest, on, overlap, plain, seconds, speechOf } from "./common.js";
import { addMark, changeMark, deleteMark, marks, marksOf } from "./marks.js";
import { closePlayer, openPlayer, playhead, playSpan, seek } from "./player.js";
import { about, action, api, download, isPassing, showError, whileBusy } from "./server.js";
import { drawSpan, listenToTimeline, loadScores, spokenIn } from "./timeline.js";
import { loadTriplets } from "./triplets.js";
import { videoOf } from "./videos.js";

const SHORTEST_S = 0.1;
const INSIDE_FRAME_S = 0.002; // A time that is rounded down would show the frame before.
const newestMoment = latest();
let moment; // video, label, duration_s, start, end and query; and for a picture's result, the time `at` which it is likest
let mark; // the mark that it came from or was last saved as, as that was then
let [opening, owed] = [Promise.resolve(), null];

const isMarked = (each) => each.video === moment.video && each.query === moment.query && isSameSpan(each, moment);
const absence = () => marksOf(moment).find((each) => each.verdict === "absent");
const said = () => ({ query: moment.query, start: moment.start, end: moment.end });

export function showMoment(chosen) {
  const { signal } = newestMoment();
  owed = null;
  if (!chosen) return close();
  opening = videoOf(chosen.video).then(
    (video) => signal.aborted || open(chosen, video),
    (error) => {
      if (signal.aborted) return;
      owed = isPassing(error) && chosen;
      close();
      showError(error);
    },
  );
}

function close() {
  [moment, $("moment").hidden] = [undefined, true];
  closePlayer();
}

function open(chosen, { id, label, duration_s, video: path }) {
  const start = Math.max(0, Math.min(chosen.start || 0, duration_s - SHORTEST_S));
  const end = Math.min(chosen.end > start ? chosen.end : Infinity, duration_s);
  const [before, query] = [moment, plain(chosen.query ?? "")];
  if (before?.video === id && before.query === query && isSameSpan(before, { start, end })) return;
  moment = { video: id, label, duration_s, start, end, query, at: chosen.at >= 0 ? chosen.at : null };
  mark = marks.find(isMarked);
  $("moment").hidden = false;
  Object.assign($("name"), { textContent: label, title: path });
  $("sentence").value = query;
  openPlayer(id, duration_s, moment.at === null ? start : moment.at + INSIDE_FRAME_S);
  draw();
  if (before?.video !== id || before.query !== query) loadScores(moment);
  loadTriplets(moment).catch(showError);
}

function draw() {
  if (!moment) return;
  drawSpan(moment);
  for (const side of ["start", "end"]) $(`${side}-time`).value = clock(moment[side]);
  drawVerdict();
  drawSpeech();
  $("collect").ariaPressed = isCollected(moment);
  $("collect").textContent = isCollected(moment) ? "✓ Collected" : "Collect";
}

const drawSpeech = () => ($("spoken").textContent = moment ? speechOf(spokenIn(moment)) : "");

function drawVerdict() {
  for (const verdict of ["right", "wrong"]) $(verdict).ariaPressed = marks.find(isMarked)?.verdict === verdict;
  $("absent").ariaPressed = Boolean(absence());
  $("update").hidden = !mark || isMarked(mark) || (mark.verdict === "absent" && mark.query === moment.query);
}

function drag(side, time) {
  const [low, high] = side === "start" ? [0, moment.end - SHORTEST_S] : [moment.start + SHORTEST_S, moment.duration_s];
  moment[side] = Math.max(0, Math.min(high, Math.max(low, Math.round(time * 10) / 10)));
  seek(moment[side]);
  draw();
}

function settle() {
  note(placeOf(moment));
  loadTriplets(moment).catch(showError);
}

// Dragging a right mark's end corrects that mark. Any other change may be meant as a second one, so it waits.
async function drop() {
  settle();
  const isCorrection = mark?.verdict === "right" && mark.query === moment.query && overlap(mark, moment) && !isMarked(mark);
  if (isCorrection && !about.read_only) await save(changeMark(mark, said()));
}

// An end that is set past the other takes that along.
function setEnd(side, time) {
  const [length, last] = [moment.end - moment.start, moment.duration_s];
  if (!(time <= last + 0.05)) {
    draw();
    throw new Error(`Type a time from 0:00 to ${clock(last)}, as seconds or as hours:minutes:seconds.`);
  }
  if (side === "start" && time > moment.end - SHORTEST_S) moment.end = Math.min(last, time + length);
  if (side === "end" && time < moment.start + SHORTEST_S) moment.start = Math.max(0, time - length);
  drag(side, time);
  settle();
}

async function save(edit) {
  const [marked, stored] = [moment, await edit];
  if (moment !== marked) return;
  mark = marks.find((each) => each.id === stored.id && each.revision === stored.revision);
  note(placeOf(moment));
  draw();
}

function judge(verdict) {
  if (!moment.query) {
    $("sentence").focus();
    throw new Error("Say what happens in the moment first.");
  }
  const known = verdict === "absent" ? absence() : marks.find((each) => isMarked(each) && each.verdict !== "absent");
  const opposite = { right: "absent", absent: "right" }[verdict];
  if (known?.verdict !== verdict && marksOf(moment).some((each) => each.verdict === opposite)) {
    throw new Error("A sentence cannot be both right somewhere in a video and nowhere in it. Delete the other mark first.");
  }
  if (!known) return save(addMark(moment, verdict));
  return save(known.verdict === verdict ? deleteMark(known) : changeMark(known, { verdict }));
}

// A mark that somebody else, or an undo, has moved is followed, unless it is being changed here.
function followMarks() {
  if (!moment) return;
  const now = mark && marks.find((each) => each.id === mark.id);
  if (now && isMarked(mark) && !isMarked(now)) {
    Object.assign(moment, { start: now.start, end: now.end, query: ($("sentence").value = now.query) });
    note(placeOf(moment));
    draw();
  }
  mark = marks.find(isMarked) ?? (now && mark);
  drawVerdict();
}

listenToTimeline({
  onDrag: drag,
  onDrop: action(drop),
  onPeak: ({ start, end }) => {
    go(placeOf({ ...moment, start, end, at: null }));
    play();
  },
});
const play = () => opening.then(() => moment && playSpan(moment));

for (const side of ["start", "end"]) {
  $(`${side}-time`).onchange = action((event) => setEnd(side, seconds(event.target.value)));
  $(`${side}-here`).onclick = action(() => setEnd(side, playhead()));
}
for (const verdict of ["right", "wrong", "absent"]) $(verdict).onclick = action(() => judge(verdict));
$("update").onclick = action(() => save(changeMark(mark, said())).catch((error) => {
  if (error.status === 409) mark = marks.find((each) => each.id === mark?.id); // Once told, the user may insist.
  throw error;
}));
$("sentence").oninput = () => {
  moment.query = plain($("sentence").value);
  drawVerdict();
};
$("sentence").onchange = () => {
  note(placeOf(moment));
  loadScores(moment);
};
$("replay").onclick = play;
$("within").onclick = () => {
  go({ within: moment.video, folder: null, top: null, ...(moment.query ? { query: moment.query, view: null, ...NO_MOMENT } : {}) });
  $("query").focus();
};
$("similar").onclick = () => search({ like: moment.video, from: moment.start, to: moment.end, within: null });
$("collect").onclick = action(() => toggleCollected({ ...moment, ...spokenIn(moment) }));
$("clip").onclick = action(() => {
  const asked = { start: moment.start, end: moment.end, pad: $("pad").value };
  return whileBusy($("clip"), "Cutting…", () => download(`videos/${moment.video}/clip`, asked));
});
on("chosen", async () => {
  await opening;
  if (moment?.at === null) playSpan(moment); // A picture's result waits at its frame.
  if (getComputedStyle($("moment")).position === "static") $("moment").scrollIntoView();
});
on("peaks", drawSpeech);
on("marks", followMarks);
on("collected", draw);
on("heartbeat", () => owed && showMoment(owed));
on("model changed", () => moment && loadScores(moment));
