// The address holds all that is shown, so links, reload and Back work.
//   query, folder, within, top, guesses   the search
//   view                                  videos, marks or collected; or else the results
//   video, start, end, sentence           the chosen moment; `sentence` only where it is not the query
import { tell } from "./common.js";

export const NO_MOMENT = { video: null, start: null, end: null, sentence: null };
export const address = () => Object.fromEntries(new URLSearchParams(location.search));
export const view = () => (["videos", "marks", "collected"].includes(address().view) ? address().view : address().query ? "results" : "videos");

export function link(changes) {
  const kept = Object.entries({ ...address(), ...changes }).filter(([, value]) => value || value === 0);
  const rounded = kept.map(([key, value]) => [key, typeof value === "number" ? +value.toFixed(3) : value]);
  return `${location.pathname}${kept.length ? "?" : ""}${new URLSearchParams(rounded)}`;
}

export function go(changes) {
  if (link(changes) !== link({})) history.pushState(null, "", link(changes));
  tell("address");
}

// For a change that is on screen already, and is not worth a step of Back.
export const note = (changes) => history.replaceState(null, "", link(changes));

export function placeOf({ video, start = null, end = null, query = null }) {
  return { video, start, end, sentence: query === address().query ? null : query };
}

addEventListener("popstate", () => tell("address"));
