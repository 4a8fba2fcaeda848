// Send files one after another, and show each one's progress: first the upload, then its indexing.
import { $, button, element, on, pause } from "./common.js";
import { isPicture, searchWith } from "./picture.js";
import { UNREACHABLE, about, api, isPassing, refresh, refusal, showError, url } from "./server.js";

const [POLL_MS, RETRY_MS] = [400, 2000];
let [sending, unsent] = [Promise.resolve(), 0];

function post(file, onProgress) {
  return new Promise((resolve, reject) => {
    const [request, form] = [new XMLHttpRequest(), new FormData()]; // fetch reports no progress for an upload
    form.append("file", file);
    request.open("POST", url("videos"));
    request.responseType = "json";
    request.upload.onprogress = (event) => onProgress(event.loaded / event.total);
    request.onload = () => (request.status === 202 ? resolve(request.response) : reject(refusal(request.status, request.response)));
    request.onerror = () => reject(refusal(0, { detail: UNREACHABLE }));
    request.send(form);
  });
}

// The server queues only so many, so a file waits here for a place.
async function send(file, show) {
  if (file.size > about.max_upload_bytes) throw new Error(`It is larger than the server's limit of ${about.max_upload_bytes / 2 ** 20} MB.`);
  for (;;) {
    try {
      return await post(file, (share) => show("Uploading", share));
    } catch (error) {
      if (error.status !== 429) throw error;
      show("Waiting", 0);
      await pause(RETRY_MS);
    }
  }
}

// The server has the file by now, and finishes it even after a restart.
async function follow(job, show) {
  for (let trouble; job.state !== "done"; ) {
    if (job.state === "failed") throw new Error(job.error);
    show(trouble ? "Uploaded. Waiting to hear from the server" : job.state === "waiting" ? "Waiting" : "Indexing", job.progress);
    await pause(trouble ? RETRY_MS : POLL_MS);
    try {
      [job, trouble] = [await api(`jobs/${job.job}`), undefined];
    } catch (error) {
      if (error.status === 404) throw new Error("The server no longer knows of it. Add it again.");
      trouble = error;
    }
  }
  return job;
}

async function add(file) {
  const [row, bar, state] = [element("li"), element("progress"), element("span", "Waiting", "quiet")];
  bar.ariaLabel = file.name;
  row.append(element("span", file.name), bar, state);
  $("uploads").append(row);
  const show = (text, share) => {
    if (state.textContent !== text) state.textContent = text;
    bar.value = share;
  };
  unsent += 1;
  const sent = sending.then(() => send(file, show)).finally(() => (unsent -= 1));
  sending = sent.catch(() => {});
  try {
    const { duplicate_of } = await follow(await sent, show);
    show(duplicate_of ? `Already in the library, as ${duplicate_of}` : "Added", 1);
    refresh().catch(showError);
  } catch (error) {
    Object.assign(state, { textContent: error.message, className: "failed" });
    if (isPassing(error)) row.append(button("Try again", () => (row.remove(), add(file))));
  }
  bar.remove();
  row.append(button("✕", () => row.remove(), `Dismiss ${file.name}`));
}

// A dropped folder gives all its files, less the hidden ones.
async function addDropped(entry) {
  if (entry.name.startsWith(".")) return;
  if (entry.isFile) return entry.file(add, showError);
  const reader = entry.createReader();
  for (let inner; (inner = await new Promise((...settle) => reader.readEntries(...settle))).length; ) inner.forEach(addDropped);
}

const hasFiles = (event) => event.dataTransfer.types.includes("Files");

$("add").onclick = () => $("files").click();
$("files").onchange = () => {
  [...$("files").files].forEach(add);
  $("files").value = "";
};
addEventListener("dragover", (event) => {
  if (!hasFiles(event)) return;
  event.preventDefault();
  const offers = [about?.uploads && "videos to add them", about?.by_picture && "a picture to search with it"].filter(Boolean);
  Object.assign($("drop"), { hidden: !offers.length, textContent: `Drop ${offers.join(", or ")}` });
});
addEventListener("dragleave", (event) => event.relatedTarget || ($("drop").hidden = true));
addEventListener("drop", (event) => {
  if (!hasFiles(event)) return;
  event.preventDefault();
  $("drop").hidden = true;
  const { files } = event.dataTransfer;
  if (files.length && [...files].every(isPicture)) return files.length === 1 ? searchWith(files[0]) : showError(new Error("Drop one picture at a time."));
  if (!about?.uploads) return showError(new Error("This server takes no uploads."));
  for (const item of [...event.dataTransfer.items].filter((each) => each.kind === "file")) {
    const entry = item.webkitGetAsEntry();
    if (entry?.isDirectory) addDropped(entry).catch(showError);
    else add(item.getAsFile());
  }
});
addEventListener("beforeunload", (event) => unsent && event.preventDefault());
on("heartbeat", () => ($("add").hidden = !about.uploads));
