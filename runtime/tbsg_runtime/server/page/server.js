// Calls to the server, its token, and what is shown when it refuses or cannot be reached.
import { $, element, tell } from "./common.js";

const SESSION = "tbsg session";
const HEARTBEAT_MS = 2000;
export const UNREACHABLE = "The server cannot be reached. Check the network, and that tbsg serve is still running.";
export let about; // the server's latest answer to /about
let shownError;

// The cookie is for a path that only this page knows, so the browser sends it to no other server on the host.
export function url(path, parameters = {}) {
  const given = Object.entries(parameters).filter(([, value]) => value !== undefined && value !== null && value !== "");
  return `${localStorage.getItem(SESSION) ?? ""}${path}${given.length ? "?" : ""}${new URLSearchParams(given)}`;
}

export function refusal(status, body) {
  const reason = status === 401 ? "This server needs its token." : body?.detail;
  return Object.assign(new Error(reason ?? `The server answered ${status}.`), { status });
}

export function cutOff(error) {
  throw error.name === "AbortError" ? error : refusal(0, { detail: UNREACHABLE });
}

// Whether the same call may work later, with nothing changed here.
export const isPassing = (error) => [0, 401, 429].includes(error.status) || error.status > 500;

export async function call(path, parameters, { json, ...options } = {}) {
  if (json) Object.assign(options, { body: JSON.stringify(json), headers: { "Content-Type": "application/json" } });
  const response = await fetch(url(path, parameters), options).catch(cutOff);
  if (!response.ok) throw refusal(response.status, await response.json().catch(() => null));
  return response;
}

export async function api(path, parameters, options = {}) {
  const text = await (await call(path, parameters, options)).text().catch(cutOff);
  options.signal?.throwIfAborted();
  return text ? JSON.parse(text) : null;
}

export async function download(path, parameters, options) {
  const response = await call(path, parameters, options);
  const [, encoded, name] = response.headers.get("Content-Disposition").match(/filename(?:\*=utf-8''(.*)|="(.*)")/);
  const href = URL.createObjectURL(await response.blob().catch(cutOff));
  Object.assign(element("a"), { href, download: name ?? decodeURIComponent(encoded) }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

export function showError(error) {
  if (error?.name === "AbortError") return;
  shownError = error;
  $("error").textContent = error && error.status !== 401 ? error.message : "";
  if (error?.status === 401 && $("login").hidden) {
    $("login").hidden = false;
    $("token").focus();
  }
}

// For what the user asks for: it clears the last error, and shows its own.
export const action = (work) => async (event) => {
  if (event?.type === "submit") event.preventDefault();
  showError(null);
  try {
    await work(event);
  } catch (error) {
    showError(error);
  }
};

export async function whileBusy(control, text, work) {
  const was = control.textContent;
  if (control.ariaBusy === "true") return;
  Object.assign(control, { textContent: text, ariaBusy: true });
  await work().finally(() => Object.assign(control, { textContent: was, ariaBusy: false }));
}

// Tells "opened" once, then "heartbeat" each time, and the names of what has changed in the library.
export async function refresh() {
  const [before, now] = [about, await api("about")];
  if (before && before.library !== now.library) location.reload();
  const isFirst = !about;
  about = now;
  [$("login").hidden, $("sign-out").hidden] = [true, !about.has_token];
  document.body.classList.toggle("read-only", about.read_only);
  document.body.classList.add("opened");
  if (shownError?.isOfHeartbeat || [0, 401, 502, 504].includes(shownError?.status)) showError(null);
  if (isFirst) tell("opened");
  for (const [name, version] of Object.entries(about.versions)) {
    if (before && version !== before.versions[name]) tell(`${name} changed`);
  }
  tell("heartbeat");
}

export async function keepInTouch() {
  if (!document.hidden || !about) await refresh().catch((error) => $("login").hidden && showError(Object.assign(error, { isOfHeartbeat: true })));
  setTimeout(keepInTouch, HEARTBEAT_MS);
}

$("login").onsubmit = action(async () => {
  const secret = [...crypto.getRandomValues(new Uint8Array(16))].map((byte) => byte.toString(16).padStart(2, "0"));
  localStorage.setItem(SESSION, localStorage.getItem(SESSION) ?? `s/${secret.join("")}/`);
  const headers = { Authorization: `Bearer ${$("token").value.trim().replace(/[^!-~]/g, "?")}` };
  await call("session", {}, { method: "POST", headers }).catch((error) => {
    throw error.status === 401 ? new Error("That is not this server's token.") : error;
  });
  $("token").value = "";
  await refresh();
  $("query").focus();
});

$("sign-out").onclick = action(async () => {
  await call("session", {}, { method: "DELETE" }).catch(() => {}); // Without its path, the cookie is of no use anyway.
  localStorage.removeItem(SESSION);
  location.reload();
});
