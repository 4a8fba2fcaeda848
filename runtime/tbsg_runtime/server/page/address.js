// The address holds all that is shown, so links, reload and Back work.
//   query; picture; or like, from, to     what to search for: a sentence, a picture's key, or a video's id and a span
//   folder, within, top, guesses          the rest of the search
//   view                                  videos, marks or collected; or else the results
//   video, start, end, at, sentence       the chosen moment; `sentence` only where it is not the query
import { tell } from "./common.js";

export const NO_MOMENT = { video: null, start: null, end: null, at: null, sentence: null };
export const address = () => Object.fromEntries(new URLSearchParams(location.search));
export const hasSearch = () => ["query", "picture", "like"].some((key) => address()[key]);
export const view = () => (["videos", "marks", "collected"].includes(address().view) ? address().view : hasSearch() ? "results" : "videos");

export function link(changes) {
  const kept = Object.entries({ ...address(), ...changes }).filter(([, value]) => value || value === 0);
  const rounded = kept.map(([key, value]) => [key, typeof value === "number" ? +value.toFixed(3) : value]);
  return `${location.pathname}${kept.length ? "?" : ""}${new URLSearchParams(rounded)}`;
}

export function go(changes) {
  if (link(changes) !== link({})) history.pushState(null, "", link(changes));
  tell("address");
}

// A new search, in the same part of the library unless `changes` say otherwise.
export function searchAgain(changes) {
  tell("new search");
  go({ ...changes, top: null, guesses: null, ...NO_MOMENT });
}

export const search = (wanted) => searchAgain({ query: null, picture: null, like: null, from: null, to: null, view: null, ...wanted });

// For a change that is on screen already, and is not worth a step of Back.
export const note = (changes) => history.replaceState(null, "", link(changes));

export function placeOf({ video, start = null, end = null, at = null, query = null }) {
  return { video, start, end, at, sentence: query === address().query ? null : query };
}

addEventListener("popstate", () => tell("address"));
