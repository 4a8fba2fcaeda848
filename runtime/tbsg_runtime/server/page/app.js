// The search box and the tabs: it shows what the address says.
import { NO_MOMENT, address, go, hasSearch, link, search, searchAgain, view } from "./address.js";
import { showCollection } from "./collection.js";
import { $, on, plain } from "./common.js";
import "./improve.js";
import { showMarks } from "./marklist.js";
import { showMoment } from "./moment.js";
import { firstHit, showResults } from "./results.js";
import { showChosen } from "./rows.js";
import { about, action, keepInTouch, showError } from "./server.js";
import "./upload.js";
import { showFilters, showVideos } from "./videos.js";

const VIEWS = { results: showResults, videos: showVideos, marks: showMarks, collected: showCollection };
let shownQuery;

function showAddress() {
  const { query = "" } = address();
  if (query !== shownQuery) $("query").value = shownQuery = query;
  document.title = query ? `${query} · tbsg` : "tbsg: find a moment";
  if (!about) return;
  showError(null);
  for (const name of Object.keys(VIEWS)) {
    $(`${name}-view`).hidden = name !== view();
    Object.assign($(`${name}-tab`), { ariaCurrent: name === view() ? "page" : null, href: link(tabPlace(name)) });
  }
  $("results-tab").hidden = !hasSearch();
  showFilters();
  VIEWS[view()]();
  showTheMoment();
}

// With none chosen, it is the best result.
function showTheMoment() {
  const { video, start, end, at, query, sentence = query } = address();
  const chosen = video ? { video, start: parseFloat(start), end: parseFloat(end), at: parseFloat(at), query: sentence } : view() === "results" && firstHit();
  $("moment").classList.toggle("asked-for", Boolean(video));
  showMoment(chosen);
  showChosen(chosen);
}

const tabPlace = (name) => ({ view: name === "results" ? null : name, ...NO_MOMENT });

for (const name of Object.keys(VIEWS)) {
  $(`${name}-tab`).onclick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    go(tabPlace(name));
  };
}
$("search").onsubmit = action(() => search({ query: plain($("query").value) }));
$("folder").onchange = () => searchAgain({ folder: $("folder").value, within: null });
$("everywhere").onclick = () => searchAgain({ within: null });
on("heartbeat", () => {
  $("query").placeholder = about.has_words ? 'Describe a moment, or put what is said in "quotes"' : "Describe a moment";
  [$("indexing").hidden, $("indexing").lastChild.value] = [about.indexing === null, about.indexing ?? 0];
});
on("address", showAddress);
on("opened", showAddress);
on("results", showTheMoment);
showAddress();
keepInTouch();
