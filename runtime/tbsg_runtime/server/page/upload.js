// Send files one after another, and show each one's progress: first the upload, then its indexing.
import { $, UNREACHABLE, api, element, refusal } from "./common.js";

const POLL_MS = 400;

function send(file, onProgress) {
  return new Promise((resolve, reject) => {
    const [request, form] = [new XMLHttpRequest(), new FormData()]; // fetch reports no progress for an upload
    form.append("file", file);
    request.open("POST", "videos");
    request.responseType = "json";
    request.upload.onprogress = (event) => onProgress(event.loaded / event.total);
    request.onload = () => (request.status === 202 ? resolve(request.response) : reject(refusal(request.status, request.response)));
    request.onerror = () => reject(new Error(UNREACHABLE));
    request.send(form);
  });
}

async function add(file, limit, show) {
  if (file.size > limit) throw new Error(`It is larger than the server's limit of ${limit / 2 ** 20} MB.`);
  let job = await send(file, (share) => show("Uploading", share));
  while (job.state !== "done") {
    if (job.state === "failed") throw new Error(job.error);
    show(job.state === "waiting" ? "Waiting" : "Indexing", job.progress);
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
    job = await api(`jobs/${job.job}`);
  }
}

export function offerUploads(limit, onAdded) {
  let queue = Promise.resolve();
  $("add").hidden = false;
  $("add").onclick = () => $("files").click();
  $("files").onchange = () => {
    for (const file of $("files").files) {
      const [row, bar, state] = [element("li"), element("progress"), element("span", "Waiting", "quiet")];
      bar.ariaLabel = file.name;
      row.append(element("span", file.name), bar, state);
      $("uploads").append(row);
      const show = (text, share) => {
        if (state.textContent !== text) state.textContent = text;
        bar.value = share;
      };
      queue = queue
        .then(() => add(file, limit, show))
        .then(() => (show("Added", 1), onAdded()))
        .catch((error) => Object.assign(state, { textContent: error.message, className: "failed" }))
        .finally(() => bar.remove());
    }
    $("files").value = "";
  };
}
