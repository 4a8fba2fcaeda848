// Ways to show and read text, and the events by which the modules hear of each other. Nothing is parsed as HTML.

export const $ = (id) => document.getElementById(id);
export const copyOf = (id) => $(id).content.firstElementChild.cloneNode(true);

export function element(tag, text = "", className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

export function button(text, onclick, ariaLabel = null) {
  return Object.assign(element("button", text), { type: "button", onclick, ariaLabel });
}

export function clock(seconds) {
  const tenths = Math.round(seconds * 10);
  const [hours, minutes] = [Math.floor(tenths / 36000), Math.floor(tenths / 600) % 60];
  const rest = ((tenths % 600) / 10).toFixed(1).padStart(4, "0");
  return hours ? `${hours}:${String(minutes).padStart(2, "0")}:${rest}` : `${minutes}:${rest}`;
}

// "75", "1:15.5" or "1:01:15,5" as seconds. Anything else is NaN.
export function seconds(text) {
  if (!/^(\d+:){0,2}\d+([.,]\d*)?$/.test(text.trim())) return NaN;
  return text.replace(",", ".").split(":").reduce((sum, part) => 60 * sum + Number(part), 0);
}

export const span = (start, end) => `${clock(start)}\u00a0–\u2060\u00a0${clock(end)}`; // never broken across lines
export const middle = ({ start, end }) => ({ at: (start + end) / 2, slack: 0.4 * (end - start) }); // for a thumbnail
export const speechOf = ({ matched, words }) => (words ? `${matched === "both" ? "Seen, and said" : "Said"}: “${words}”` : "");
export const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
export const plain = (sentence) => sentence.trim().replace(/\s+/g, " ");
export const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));
export const isSameSpan = (one, other) => Math.abs(one.start - other.start) < 0.05 && Math.abs(one.end - other.end) < 0.05;

export function overlap(one, other) {
  const shared = Math.min(one.end, other.end) - Math.max(one.start, other.start);
  return Math.max(0, shared) / (Math.max(one.end, other.end) - Math.min(one.start, other.start));
}

// Each call cancels the one before it, so that a slow answer never replaces a newer one.
export function latest() {
  let controller;
  return () => {
    controller?.abort();
    controller = new AbortController();
    return { signal: controller.signal };
  };
}

const events = new EventTarget();
export const tell = (name) => events.dispatchEvent(new Event(name));
export const on = (name, listener) => events.addEventListener(name, () => listener());
