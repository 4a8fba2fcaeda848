// The list of videos, and the filters that keep a search to a folder or to one video.
import { NO_MOMENT, address, go, view } from "./address.js";
import { $, button, clock, count, latest, middle, on } from "./common.js";
import { fill, row } from "./rows.js";
import { about, action, api, isPassing, refresh, showError } from "./server.js";

const PAGE = 50;
const known = new Map();
const newestList = latest();
let [listed, shown, folders, isOwed] = [null, [], [], false];

export function videoOf(id) {
  if (!known.has(id)) {
    known.set(id, api(`videos/${encodeURIComponent(id)}`));
    known.get(id).catch(() => known.delete(id));
  }
  return known.get(id);
}

async function remove(video) {
  if (!confirm(`Delete ${video.name} from the library, with its file and its marks?`)) return;
  await api(`videos/${video.id}`, {}, { method: "DELETE" });
  await refresh();
  go({ ...(address().video === video.id && NO_MOMENT), ...(address().within === video.id && { within: null }) });
}

function videoRow(video) {
  const words = { name: video.label, when: clock(video.duration_s), title: video.video };
  const extra = video.playable ? { picture: middle({ start: 0, end: video.duration_s }) } : { detail: "No file to play" };
  const buttons = video.uploaded && about.uploads ? [button("Remove", action(() => remove(video)), `Remove ${video.label}`)] : [];
  return row({ video: video.id }, { ...words, ...extra }, ...buttons);
}

async function list(earlier) {
  const asked = { folder: address().folder, name: $("named").value.trim(), offset: earlier.length, limit: PAGE + 1 };
  isOwed = false;
  try {
    const found = await api("videos", asked, newestList());
    shown = [...earlier, ...found.slice(0, PAGE)];
    $("more-videos").hidden = found.length <= PAGE;
    $("no-videos").hidden = shown.length > 0 || !about.videos;
    fill($("videos"), shown.map(videoRow));
  } catch (error) {
    isOwed = isPassing(error);
    showError(error);
  }
}

export function showVideos() {
  const how = about.watching ? "Videos appear here as they arrive in the watched folder." : about.uploads ? "Drop videos on this page, or run tbsg index." : "Fill it with tbsg index.";
  $("size").textContent = about.videos
    ? `${count(about.videos, "video")} to search. Describe what happens, such as “a person opens the door”.`
    : `The library is empty. ${how}`;
  $("named").hidden = !about.videos;
  const wanted = JSON.stringify([address().folder, $("named").value, about.versions.videos]);
  if (isOwed || wanted !== listed) list([]);
  listed = wanted;
}

export function showFilters() {
  const { folder = "", within } = address();
  const options = folders.map((each) => new Option(`${each.label} (${each.videos})`, each.folder));
  if (folder && !folders.some((each) => each.folder === folder)) options.push(new Option(folder, folder));
  $("folder").replaceChildren(new Option("All folders", ""), ...options);
  Object.assign($("folder"), { value: folder, hidden: !options.length || Boolean(within) });
  $("everywhere").hidden = !within;
  const showName = (name) => ($("everywhere").textContent = `Only in ${name} ✕`);
  if (within) videoOf(within).then((video) => showName(video.label), () => showName("a video that is gone"));
}

async function loadFolders() {
  folders = await api("folders");
  showFilters();
}

$("named").oninput = showVideos;
$("more-videos").onclick = () => list(shown);
on("opened", () => loadFolders().catch(showError));
on("heartbeat", () => isOwed && view() === "videos" && showVideos());
on("videos changed", () => {
  known.clear();
  loadFolders().catch(showError);
  if (view() === "videos") showVideos();
});
