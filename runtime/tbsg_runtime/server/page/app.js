// The search box and its results.
import { $, api, count, latest, showError, span } from "./common.js";
import { markOf, openMarks } from "./marks.js";
import { closeMoment, showMoment } from "./moment.js";
import { offerUploads } from "./upload.js";

const main = document.querySelector("main");
const newestSearch = latest();
let about;

async function describeLibrary() {
  about = await api("about");
  if ($("results").children.length) return;
  const how = about.uploads ? "Add videos here, or run tbsg index." : "Fill it with tbsg index.";
  $("status").textContent = about.videos
    ? `${count(about.videos, "video")} to search. Describe what happens, such as “a person opens the door”.`
    : `The library is empty. ${how}`;
}

async function open() {
  await describeLibrary();
  $("login").hidden = true;
  $("error").textContent = "";
  openMarks(about.library);
  if (about.uploads) offerUploads(about.max_upload_bytes, () => describeLibrary().catch(showError));
  $("query").focus();
}

function result(hit) {
  const row = $("result").content.firstElementChild.cloneNode(true);
  const part = (selector) => row.querySelector(selector);
  const showMark = () => {
    const { start, end, verdict } = markOf(hit);
    part(".when").textContent = span(start, end);
    Object.assign(part(".verdict"), { textContent: { right: "✓ right", wrong: "✗ wrong" }[verdict] ?? "", className: `verdict ${verdict}` });
  };
  showMark();
  part(".name").textContent = hit.about.name;
  part(".score").textContent = hit.score.toFixed(2);
  part("meter").value = hit.score;
  part("button").title = hit.video;
  if (hit.about.playable) {
    const src = `videos/${hit.id}/thumbnail?at=${((hit.start + hit.end) / 2).toFixed(2)}`;
    Object.assign(part("img"), { src, hidden: false, onerror: () => (part("img").hidden = true) });
  }
  part("button").addEventListener("click", (event) => {
    for (const other of $("results").querySelectorAll("button")) other.ariaCurrent = other === event.currentTarget;
    showMoment(hit, showMark, event.isTrusted);
    const isBelow = getComputedStyle($("moment")).position === "static"; // as on a phone
    if (event.isTrusted && isBelow) $("moment").scrollIntoView();
  });
  return row;
}

async function search(bestGuesses) {
  const [query, options] = [$("query").value.trim(), newestSearch()];
  main.ariaBusy = true;
  $("status").textContent = "Searching…";
  $("error").textContent = "";
  $("guesses").hidden = true;
  let hits = [];
  try {
    if (!about) await open();
    const found = await api("search", { query, min_score: bestGuesses ? 0 : about.min_score }, options);
    const ids = [...new Set(found.map((hit) => hit.id))];
    const videos = await Promise.all(ids.map((id) => api(`videos/${id}`, {}, options)));
    hits = found.map((hit) => ({ ...hit, about: videos[ids.indexOf(hit.id)] }));
    $("status").textContent = hits.length ? `${count(hits.length, "moment")} for “${query}”` : `Nothing matches “${query}”.`;
    $("guesses").hidden = hits.length > 0 || bestGuesses || !about.videos;
  } catch (error) {
    if (options.signal.aborted) return;
    $("status").textContent = "";
    showError(error);
  }
  main.ariaBusy = false;
  closeMoment();
  $("results").replaceChildren(...hits.map(result));
  $("results").querySelector("button")?.click();
}

$("search").addEventListener("submit", (event) => {
  event.preventDefault();
  search(false);
});
$("guesses").addEventListener("click", () => search(true));
$("results").addEventListener("keydown", (event) => {
  const side = { ArrowDown: "nextElementSibling", ArrowUp: "previousElementSibling" }[event.key];
  if (!side) return;
  event.preventDefault();
  event.target.closest("li")[side]?.querySelector("button").focus();
});
$("login").addEventListener("submit", (event) => {
  event.preventDefault();
  const headers = { Authorization: `Bearer ${$("token").value.trim().replace(/[^!-~]/g, "?")}` };
  api("session", {}, { method: "POST", headers })
    .then(open)
    .catch((error) => showError(error.status === 401 ? new Error("That is not this server's token.") : error));
});
open().catch((error) => {
  $("status").textContent = "";
  showError(error);
});
