// The results of the search in the address.
import { address, go, view } from "./address.js";
import { $, clock, count, element, latest, middle, on, span, speechOf, tell } from "./common.js";
import { VERDICTS, markNear } from "./marks.js";
import { pictureForm, showExample } from "./picture.js";
import { fill, row } from "./rows.js";
import { about, api, isPassing, showError } from "./server.js";
import { videoOf } from "./videos.js";

const [PAGE, MOST] = [10, 1000];
const newestSearch = latest();
let [hits, searched, isOwed] = [[], null, false];

const top = () => Math.min(MOST, Math.max(1, parseInt(address().top) || PAGE));

// A result that has been marked opens with its corrected ends.
function momentOf(hit) {
  const found = { video: hit.id, start: hit.start, end: hit.end, at: hit.at, query: hit.query };
  return markNear(found) ?? found;
}

export const firstHit = () => hits[0] && momentOf(hits[0]);
const forgetSearch = () => (searched = null);

function hitRow(hit) {
  const moment = momentOf(hit);
  const picture = hit.about.playable && (hit.at === undefined ? middle(hit) : { at: hit.at, slack: Math.min(0.5, hit.at - hit.start, hit.end - hit.at) * (hit !== hits[0]) });
  const item = row(moment, { name: hit.about.label, when: span(moment.start, moment.end), speech: speechOf(hit), picture, title: hit.video });
  item.querySelector(".row").classList.add("result");
  item.querySelector(".detail").append(
    Object.assign(element("meter"), { value: hit.score, ariaHidden: true }),
    element("span", ` ${hit.score.toFixed(2)} `, "score"),
    element("span", hit.at === undefined ? "" : `at ${clock(hit.at)} `),
    element("span", VERDICTS[moment.verdict] ?? "", `verdict ${moment.verdict ?? ""}`),
  );
  return item;
}

const draw = () => fill($("results"), hits.map(hitRow));

// The hits, and words for what they match.
async function ask({ query, picture, like, from, to, ...rest }, options) {
  if (query) return [await api("search", { query, ...rest }, options), `“${query}”`];
  const body = picture && pictureForm();
  const found = await (picture ? api("search", rest, { method: "POST", body, ...options }) : api(`videos/${encodeURIComponent(like)}/similar`, { start: from, end: to, ...rest }, options));
  const what = picture ? body.get("image").name : `${(await videoOf(like)).label}, ${span(+from, +to)}`;
  return [found.map((hit) => ({ ...hit, query: "" })), what];
}

export async function showResults() {
  const { query, picture, like, from, to, folder, within, guesses } = address();
  const asked = { query, picture, like, from, to, folder, video: within, top_k: top(), min_score: guesses ? 0 : about.min_score };
  if (searched === JSON.stringify(asked)) return;
  const [options, wasOwed] = [newestSearch(), isOwed];
  [searched, isOwed, $("results").ariaBusy, $("guesses").hidden] = [JSON.stringify(asked), false, true, true];
  $("status").textContent = "Searching…";
  showExample();
  try {
    const [found, what] = await ask(asked, options);
    const videos = await Promise.all(found.map((hit) => videoOf(hit.id)));
    options.signal.throwIfAborted();
    hits = found.map((hit, index) => ({ ...hit, about: videos[index] }));
    $("status").textContent = hits.length ? `${count(hits.length, "moment")} ${query ? "for" : "like"} ${what}` : `Nothing ${query ? "matches" : "looks like"} ${what}.`;
    if (!hits.length && !about.has_words && /^["“„].*["”“]$/.test(query)) $("status").append(" The library has no subtitles or transcripts: see tbsg index --speech.");
    $("guesses").hidden = hits.length === top() || Boolean(guesses) || !about.videos;
    $("guesses").textContent = hits.length ? "Show weaker matches" : "Show the best guesses";
    if (wasOwed) showError(null);
  } catch (error) {
    if (options.signal.aborted) return;
    [hits, searched, isOwed, $("status").textContent] = [[], null, isPassing(error), ""];
    showError(error);
  }
  [$("results").ariaBusy, $("more").hidden] = [false, hits.length < top() || top() === MOST];
  draw();
  tell("results");
}

function searchAgain() {
  forgetSearch();
  if (view() === "results") showResults();
}

$("guesses").onclick = () => go({ guesses: 1 });
$("more").onclick = () => go({ top: Math.min(MOST, top() + Math.max(PAGE, Math.floor(top() / 20) * PAGE)) });
on("marks", draw);
on("heartbeat", () => isOwed && searchAgain());
on("model changed", searchAgain);
on("videos changed", forgetSearch);
on("new search", forgetSearch);
