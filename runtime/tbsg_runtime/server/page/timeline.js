// The timeline: the score over time with its peaks, the moment's two handles, and the playhead.
import { $, clock, latest, on, overlap, tell } from "./common.js";
import { playhead, seek } from "./player.js";
import { api, isPassing, showError } from "./server.js";

const KEY_STEPS_S = { ArrowLeft: -0.1, ArrowDown: -0.1, ArrowRight: 0.1, ArrowUp: 0.1, PageDown: -5, PageUp: 5, Home: -Infinity, End: Infinity };
const REACH_PX = 5; // A peak in a long video is thinner than a finger.
const LEAST_PEAK = 0.05; // of the highest
const newestScores = latest();
let [moment, peaks, isOwed] = [undefined, [], false];

const percent = (time) => `${Math.min(100, (100 * time) / moment.duration_s)}%`;

// What was said in a span, of all that matches the sentence.
export function spokenIn(span) {
  const [{ matched, words } = {}] = peaks.filter((each) => each.words && overlap(each, span)).sort((one, other) => overlap(other, span) - overlap(one, span));
  return { matched, words };
}

function timeAt(x) {
  const { left, width } = $("timeline").getBoundingClientRect();
  return ((x - left) / width) * moment.duration_s;
}

export function drawSpan(shown) {
  moment = shown;
  Object.assign($("span").style, { left: percent(moment.start), width: percent(moment.end - moment.start) });
  $("length").textContent = clock(moment.duration_s);
  for (const side of ["start", "end"]) {
    $(side).style.left = percent(moment[side]);
    Object.assign($(side), { ariaValueMin: 0, ariaValueMax: moment.duration_s, ariaValueNow: moment[side], ariaValueText: clock(moment[side]) });
  }
}

export async function loadScores({ video, query }) {
  const options = newestScores();
  [peaks, isOwed] = [[], false];
  tell("peaks");
  $("curve").setAttribute("points", "");
  $("scale").textContent = query ? "Loading the scores…" : "";
  if (!query) return;
  try {
    const asked = [["timeline", { query }], ["find", { query, top_k: 125 }]];
    const [scores, found] = await Promise.all(asked.map(([route, each]) => api(`videos/${video}/${route}`, each, options)));
    for (const { start, end, score } of found.filter((each) => each.words)) { // The curve is of what is seen.
      const [first, last] = [start, end].map((time) => (scores.length * time) / moment.duration_s);
      for (let index = Math.floor(first); index < Math.min(last, scores.length); index++) scores[index] = Math.max(scores[index], score);
    }
    const top = Math.min(1, Math.max(0.2, 1.1 * Math.max(...scores)));
    const points = scores.map((score, index) => `${(1000 * index) / scores.length},${100 - (100 * score) / top}`);
    peaks = found.filter((each) => each.score >= LEAST_PEAK * found[0].score);
    tell("peaks");
    $("curve").setAttribute("points", `0,100 ${points.join(" ")} 1000,100`);
    $("scale").textContent = `score, up to ${top.toFixed(2)}`;
  } catch (error) {
    if (options.signal.aborted) return;
    [isOwed, $("scale").textContent] = [isPassing(error), ""];
    showError(error);
  }
}

export function listenToTimeline({ onDrag, onDrop, onPeak }) {
  for (const side of ["start", "end"]) {
    const handle = $(side);
    let [grip, from] = [0, 0];
    handle.addEventListener("pointerdown", (event) => {
      [grip, from] = [timeAt(event.clientX) - moment[side], moment[side]];
      handle.setPointerCapture(event.pointerId);
    });
    handle.addEventListener("pointermove", (event) => {
      if (handle.hasPointerCapture(event.pointerId)) onDrag(side, timeAt(event.clientX) - grip);
    });
    handle.addEventListener("lostpointercapture", () => moment[side] !== from && onDrop());
    handle.addEventListener("click", (event) => moment[side] !== from && event.stopPropagation());
    handle.addEventListener("keydown", (event) => {
      if (!(event.key in KEY_STEPS_S)) return;
      event.preventDefault();
      onDrag(side, moment[side] + KEY_STEPS_S[event.key] * (event.shiftKey ? 10 : 1));
    });
    handle.addEventListener("keyup", (event) => event.key in KEY_STEPS_S && onDrop());
  }
  // Inside the chosen moment, and where there is no peak, a click only moves the playhead.
  $("timeline").addEventListener("click", ({ clientX }) => {
    const [from, time, to] = [-REACH_PX, 0, REACH_PX].map((offset) => timeAt(clientX + offset));
    const isInside = moment.start <= time && time <= moment.end && moment.end - moment.start < 0.99 * moment.duration_s;
    const peak = !isInside && peaks.find((each) => each.start <= to && from <= each.end);
    if (peak) onPeak(peak);
    else seek(Math.max(0, time));
  });
}

$("player").addEventListener("timeupdate", () => moment && ($("playhead").style.left = percent(playhead())));
on("heartbeat", () => isOwed && loadScores(moment));
