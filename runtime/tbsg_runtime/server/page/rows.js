// A row of any of the lists: a picture and some words, which choose a moment or a whole video.
import { go, placeOf } from "./address.js";
import { $, copyOf, isSameSpan, tell } from "./common.js";
import { url } from "./server.js";

const moments = new WeakMap();
let chosen;

// `moment` has a video's id, and may have start, end and query. Without `video`, the row chooses nothing.
export function row(moment, { name, when, detail = "", speech = "", picture, title = "" }, ...buttons) {
  const item = copyOf("row");
  const part = (selector) => item.querySelector(selector);
  for (const [key, text] of Object.entries({ name, when, detail, speech })) part(`.${key}`).textContent = text;
  if (moment.video && picture) {
    const src = url(`videos/${moment.video}/thumbnail`, { at: picture.at.toFixed(3), slack: picture.slack.toFixed(2) });
    Object.assign(part("img"), { src, hidden: false, onerror: () => (part("img").hidden = true) });
  }
  Object.assign(part(".row"), { title, disabled: !moment.video, ariaCurrent: isChosen(moment) });
  part(".row").onclick = () => {
    go(placeOf(moment));
    tell("chosen");
  };
  moments.set(part(".row"), moment);
  item.append(...buttons);
  return item;
}

function isChosen(moment) {
  if (!chosen || chosen.video !== moment.video) return false;
  return moment.start === undefined || (isSameSpan(moment, chosen) && (moment.query || "") === (chosen.query || ""));
}

export function showChosen(moment) {
  chosen = moment;
  for (const each of document.querySelectorAll(".row")) each.ariaCurrent = isChosen(moments.get(each));
}

// The keyboard's focus stays at its place in the list.
export function fill(list, rows) {
  const place = [...list.children].findIndex((item) => item.contains(document.activeElement));
  list.replaceChildren(...rows);
  rows[Math.min(place, rows.length - 1)]?.querySelector(".row").focus({ preventScroll: true });
}

$("lists").addEventListener("keydown", (event) => {
  const side = { ArrowDown: "nextElementSibling", ArrowUp: "previousElementSibling" }[event.key];
  if (!side || !event.target.matches(".row")) return;
  event.preventDefault();
  event.target.closest("li")[side]?.querySelector(".row").focus();
});
