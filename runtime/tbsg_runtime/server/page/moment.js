// The chosen result: the player, the timeline with its two handles, the verdict and the triplets.
import { $, api, clock, element, latest, showError, span } from "./common.js";
import { markOf, setMark } from "./marks.js";

const SHORTEST_S = 0.1;
const KEY_STEPS_S = { ArrowLeft: -0.1, ArrowDown: -0.1, ArrowRight: 0.1, ArrowUp: 0.1, PageDown: -5, PageUp: 5, Home: -Infinity, End: Infinity };
const player = $("player");
const newestCurve = latest();
const newestTriplets = latest();
let hit, mark, onMarked, stopAt;

const percent = (seconds) => `${Math.min(100, (100 * seconds) / hit.about.duration_s)}%`;

export function closeMoment() {
  player.pause();
  $("moment").hidden = true;
}

export function showMoment(chosen, marked, play) {
  [hit, mark, onMarked] = [chosen, markOf(chosen), marked];
  $("moment").hidden = false;
  $("name").textContent = hit.about.name;
  $("name").title = hit.video;
  $("length").textContent = clock(hit.about.duration_s);
  const source = `videos/${hit.id}/file`;
  showPlayer(hit.about.playable ? "" : "This entry was indexed from features, so there is no video to play.");
  if (!hit.about.playable) player.pause();
  else if (player.getAttribute("src") !== source || player.error) player.src = source;
  jump(play);
  draw();
  loadCurve().catch(showError);
  loadTriplets().catch(showError);
}

function showPlayer(reason) {
  player.hidden = $("replay").hidden = $("playhead").hidden = Boolean(reason);
  $("unplayable").hidden = !reason;
  $("unplayable").textContent = reason;
}

function jump(play) {
  if (player.hidden) return;
  [player.currentTime, stopAt] = [mark.start, mark.end];
  if (play) player.play().catch(() => {}); // A file that cannot be played is reported by the error event.
}

function draw() {
  $("span").style.left = percent(mark.start);
  $("span").style.width = percent(mark.end - mark.start);
  $("times").textContent = span(mark.start, mark.end);
  for (const side of ["start", "end"]) {
    $(side).style.left = percent(mark[side]);
    Object.assign($(side), { ariaValueMin: 0, ariaValueMax: hit.about.duration_s, ariaValueNow: mark[side], ariaValueText: clock(mark[side]) });
  }
  for (const verdict of ["right", "wrong"]) $(verdict).ariaPressed = mark.verdict === verdict;
}

async function loadCurve() {
  $("curve").setAttribute("points", "");
  $("scale").textContent = "Loading the scores…";
  const scores = await api(`videos/${hit.id}/timeline`, { query: hit.query }, newestCurve());
  const top = Math.min(1, Math.max(0.2, 1.1 * Math.max(...scores)));
  const points = scores.map((score, index) => `${(1000 * index) / scores.length},${100 - (100 * score) / top}`);
  $("curve").setAttribute("points", `0,100 ${points.join(" ")} 1000,100`);
  $("scale").textContent = `score, up to ${top.toFixed(2)}`;
}

async function loadTriplets() {
  $("graph").hidden = true;
  const triplets = await api(`videos/${hit.id}/triplets`, { start: mark.start, end: mark.end }, newestTriplets());
  const rows = triplets.map(({ words, spans }) => {
    const row = element("li");
    row.append(element("span", words), element("span", spans.map((each) => span(...each)).join(", "), "quiet"));
    return row;
  });
  $("triplets").replaceChildren(...rows);
  $("graph").hidden = !rows.length;
}

function move(side, seconds) {
  const [low, high] = side === "start" ? [0, mark.end - SHORTEST_S] : [mark.start + SHORTEST_S, hit.about.duration_s];
  mark[side] = Math.max(0, Math.min(high, Math.max(low, Math.round(seconds * 10) / 10)));
  if (!player.hidden) {
    player.pause();
    [player.currentTime, stopAt] = [mark[side], undefined];
  }
  draw();
}

function keep(changes) {
  setMark(hit, Object.assign(mark, changes));
  draw();
  onMarked();
}

function secondsAt(x) {
  const { left, width } = $("timeline").getBoundingClientRect();
  return ((x - left) / width) * hit.about.duration_s;
}

for (const side of ["start", "end"]) {
  const handle = $(side);
  const settle = () => {
    keep();
    loadTriplets().catch(showError);
  };
  let grip = 0;
  handle.addEventListener("pointerdown", (event) => {
    grip = secondsAt(event.clientX) - mark[side];
    handle.setPointerCapture(event.pointerId);
  });
  handle.addEventListener("pointermove", (event) => {
    if (handle.hasPointerCapture(event.pointerId)) move(side, secondsAt(event.clientX) - grip);
  });
  handle.addEventListener("lostpointercapture", settle);
  handle.addEventListener("keydown", (event) => {
    if (!(event.key in KEY_STEPS_S)) return;
    event.preventDefault();
    move(side, mark[side] + KEY_STEPS_S[event.key] * (event.shiftKey ? 10 : 1));
  });
  handle.addEventListener("keyup", (event) => event.key in KEY_STEPS_S && settle());
}

for (const verdict of ["right", "wrong"]) {
  $(verdict).addEventListener("click", () => keep({ verdict: mark.verdict === verdict ? null : verdict }));
}
$("replay").addEventListener("click", () => jump(true));
$("timeline").addEventListener("click", (event) => {
  if (!event.target.closest(".handle") && !player.hidden) [player.currentTime, stopAt] = [secondsAt(event.clientX), undefined];
});
player.addEventListener("error", () => showPlayer("This browser cannot play the file. MP4 with H.264, and WebM, play everywhere."));
player.addEventListener("timeupdate", () => {
  $("playhead").style.left = percent(player.currentTime);
  if (player.currentTime >= stopAt) {
    player.pause();
    stopAt = undefined;
  }
});
