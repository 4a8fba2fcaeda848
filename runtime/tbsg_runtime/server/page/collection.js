// Moments that the user has set aside, to export together. They stay in this browser, apart for each library.
import { view } from "./address.js";
import { $, button, isSameSpan, middle, on, span, speechOf, tell } from "./common.js";
import { fill, row } from "./rows.js";
import { about, action, download, whileBusy } from "./server.js";

const key = () => `tbsg collected ${about.library}`;
const read = () => JSON.parse(localStorage.getItem(key()) ?? "[]");
const isSame = (one, other) => one.video === other.video && isSameSpan(one, other);
export const isCollected = (moment) => read().some((each) => isSame(each, moment));

function write(moments) {
  localStorage.setItem(key(), JSON.stringify(moments));
  tell("collected");
}

export function toggleCollected({ video, start, end, query, label, matched, words }) {
  const [moment, others] = [{ video, start, end, query, label, matched, words }, read().filter((each) => !isSame(each, { video, start, end }))];
  write(isCollected(moment) ? others : [...others, moment]);
}

function moveUp(moment) {
  const moments = read();
  const place = moments.findIndex((each) => isSame(each, moment));
  if (place > 0) moments.splice(place - 1, 0, ...moments.splice(place, 1));
  write(moments);
}

function collectedRow(moment, place) {
  const words = { name: moment.label, when: span(moment.start, moment.end), detail: moment.query, speech: speechOf(moment) };
  const up = Object.assign(button("↑", action(() => moveUp(moment)), "Move up"), { disabled: !place });
  const out = button("✕", action(() => toggleCollected(moment)), "Take out of the collection");
  return row(moment, { ...words, picture: middle(moment) }, up, out);
}

export function showCollection() {
  const moments = read();
  $("collected-tab").textContent = moments.length ? `Collected (${moments.length})` : "Collected";
  [$("exports").hidden, $("none-collected").hidden] = [!moments.length, moments.length > 0];
  if (view() === "collected") fill($("collected"), moments.map(collectedRow));
}

for (const control of $("exports").querySelectorAll("[data-format]")) {
  control.onclick = action(() => {
    const json = read().map(({ video, start, end, query, matched, words }) => ({ id: video, start, end, query, matched, words }));
    const asked = { format: control.dataset.format, pad: $("export-pad").value };
    return whileBusy(control, "Exporting…", () => download("export", asked, { method: "POST", json }));
  });
}
$("clear").onclick = action(() => confirm("Empty the collection?") && write([]));
addEventListener("storage", () => about && tell("collected"));
on("collected", showCollection);
on("opened", showCollection);
