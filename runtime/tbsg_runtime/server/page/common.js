// Calls to the server, and ways to show text. Nothing is ever parsed as HTML.

export const $ = (id) => document.getElementById(id);

export function element(tag, text = "", className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

export function clock(seconds) {
  const tenths = Math.round(seconds * 10);
  return `${Math.floor(tenths / 600)}:${((tenths % 600) / 10).toFixed(1).padStart(4, "0")}`;
}

export const span = (start, end) => `${clock(start)}\u00a0–\u2060\u00a0${clock(end)}`; // never broken across lines
export const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
export const UNREACHABLE = "The server cannot be reached. Check that tbsg serve is still running.";

export function refusal(status, body) {
  return Object.assign(new Error(body?.detail ?? `The server answered ${status}.`), { status });
}

export async function api(path, parameters = {}, options = {}) {
  const response = await fetch(`${path}?${new URLSearchParams(parameters)}`, options).catch((error) => {
    throw error.name === "AbortError" ? error : new Error(UNREACHABLE);
  });
  const body = await response.json().catch(() => null);
  options.signal?.throwIfAborted();
  if (!response.ok) throw refusal(response.status, body);
  return body;
}

export function showError(error) {
  if (error.name === "AbortError") return;
  $("error").textContent = error.message;
  if (error.status === 401) {
    $("login").hidden = false;
    $("token").focus();
  }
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
