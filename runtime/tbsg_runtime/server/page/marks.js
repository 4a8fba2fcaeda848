// What the user has marked. It stays in this browser, apart for each library, until it is downloaded.
import { $, element, showError } from "./common.js";

let storageKey;
const read = () => JSON.parse(localStorage.getItem(storageKey) ?? "{}");
const keyOf = (hit) => JSON.stringify([hit.id, hit.query, hit.start.toFixed(1), hit.end.toFixed(1)]);
const right = () => Object.values(read()).filter((mark) => mark.verdict === "right");

export function openMarks(library) {
  storageKey = `tbsg marks ${library}`;
  showCount();
}

export const markOf = (hit) => read()[keyOf(hit)] ?? { start: hit.start, end: hit.end, verdict: null };

export function setMark(hit, changes) {
  const about = { query: hit.query, vid: hit.about.annotation_id, duration: hit.about.duration_s };
  try {
    localStorage.setItem(storageKey, JSON.stringify({ ...read(), [keyOf(hit)]: { ...markOf(hit), ...about, ...changes } }));
  } catch {
    showError(new Error("This browser has no room to keep the mark. Download the marks, then clear this site's data."));
  }
  showCount();
}

function showCount() {
  const total = right().length;
  $("download").disabled = !total;
  $("download").textContent = total ? `Download marks (${total})` : "Download marks";
}

// Moment-DETR jsonl: a line for each sentence and video, with every moment that was marked right.
function annotations() {
  const lines = new Map();
  for (const { query, vid, duration, start, end } of right()) {
    const key = JSON.stringify([vid, query]);
    if (!lines.has(key)) lines.set(key, { qid: lines.size, query, vid, duration, relevant_windows: [] });
    lines.get(key).relevant_windows.push([start, end].map((time) => Math.min(+time.toFixed(2), duration)));
  }
  return [...lines.values()].map((line) => `${JSON.stringify(line)}\n`).join("");
}

$("download").addEventListener("click", () => {
  const href = URL.createObjectURL(new Blob([annotations()], { type: "application/jsonl" }));
  Object.assign(element("a"), { href, download: "marks.jsonl" }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
});
addEventListener("storage", () => storageKey && showCount());
