// The library's marks, as this page last saw them, and its own edits with their undoing. It tells "marks".
import { $, count, latest, on, overlap, tell } from "./common.js";
import { about, action, api, showError } from "./server.js";

export const VERDICTS = { right: "✓ right", wrong: "✗ wrong", absent: "∅ not in this video" };
export let marks = [];
const undoings = [];
const revisions = new Map(); // of the marks that this page has edited, as it left them
const newestList = latest();
let edits = Promise.resolve();

export async function loadMarks() {
  marks = await api("marks", {}, newestList());
  tell("marks");
}

export const marksOf = ({ video, query }) => marks.filter((mark) => mark.video === video && mark.query === query);

export function markNear(moment) {
  const near = marksOf(moment).filter((mark) => mark.verdict !== "absent" && overlap(mark, moment) > 0.3);
  return near.sort((one, other) => overlap(other, moment) - overlap(one, moment))[0];
}

// A newer revision is passed only if this page made it.
const revisionOf = (mark) => Math.max(mark.revision, revisions.get(mark.id) ?? 0);
const put = (mark) => api(`marks/${mark.id}`, {}, { method: "PUT", json: { ...mark, revision: revisionOf(mark) } });
const drop = (mark) => api(`marks/${mark.id}`, { revision: revisionOf(mark) }, { method: "DELETE" });

// Edits go one after another, and each is followed by the list as it then is.
function edit(message, send, undo) {
  const done = edits.then(async () => {
    try {
      const mark = await send();
      revisions.set(mark.id, mark.revision);
      if (undo) undoings.push(() => undo(mark));
      say(message);
      return mark;
    } finally {
      await loadMarks().catch(showError);
    }
  });
  edits = done.catch(() => {});
  return done;
}

export function addMark({ video, query, start, end }, verdict) {
  return edit("Marked.", () => api("marks", {}, { method: "POST", json: { video, query, start, end, verdict } }), drop);
}

export const changeMark = (mark, changes) => edit("Mark changed.", () => put({ ...mark, ...changes }), () => put(mark));
export const deleteMark = (mark) => edit("Mark deleted.", () => drop(mark), () => put(mark));

export function say(message) {
  [$("said").textContent, $("toast").hidden, $("undo").hidden] = [message, false, !undoings.length];
}

const undo = action(async () => {
  await edits;
  if (undoings.length) await edit("Undone.", undoings.pop());
});

// Marks were once kept in the browser. Each leaves it only when the library has it.
async function takeOver() {
  const key = `tbsg marks ${about.library}`;
  const kept = () => Object.entries(JSON.parse(localStorage.getItem(key) ?? "{}"));
  let [moved, left] = [0, 0];
  for (const [place, { query, start, end, verdict }] of kept().filter(([, mark]) => mark.verdict)) {
    const json = { video: JSON.parse(place)[0], query, start, end, verdict };
    const isStored = await api("marks", {}, { method: "POST", json }).then(() => true, (error) => error.status === 409);
    if (isStored) localStorage.setItem(key, JSON.stringify(Object.fromEntries(kept().filter(([other]) => other !== place))));
    [moved, left] = [moved + isStored, left + !isStored];
  }
  const why = about.read_only ? "this server is read-only" : "their videos are in the library";
  if (moved || left) {
    const stays = left ? `${count(left, "mark")} can only stay in this browser ${about.read_only ? "while" : "until"} ${why}.` : "";
    say(`${moved ? `${count(moved, "mark")} moved from this browser into the library.` : ""} ${stays}`);
  }
}

$("undo").onclick = undo;
$("dismiss").onclick = () => ($("toast").hidden = true);
addEventListener("keydown", (event) => {
  if ((event.ctrlKey || event.metaKey) && !event.shiftKey && event.key === "z" && !event.target.matches("input")) undo();
});
on("opened", () => takeOver().finally(loadMarks).catch(showError));
for (const name of ["marks changed", "videos changed"]) on(name, () => loadMarks().catch(showError));
