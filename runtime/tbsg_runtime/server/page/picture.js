// A picture to search with: dropped, pasted or chosen. It stays in this tab, and the address holds only a key to it.
import { address, search } from "./address.js";
import { $, on } from "./common.js";
import { about, url } from "./server.js";

const pictures = new Map();
const STILL = /\.(jpe?g|jfif|png|webp|avif|bmp|tiff?|hei[cf])$/i;

// A GIF may be a video, so a dropped one is added to the library where that can be done.
export const isPicture = (file) => (file.type === "image/gif" ? !about?.uploads : file.type.startsWith("image/") || STILL.test(file.name));

export function searchWith(file) {
  const key = Math.random().toString(36).slice(2, 10);
  pictures.set(key, { file, src: URL.createObjectURL(file) });
  search({ picture: key });
}

export function pictureForm() {
  const { file } = pictures.get(address().picture) ?? {};
  if (!file) throw new Error("The picture was not kept. Drop, paste or choose it again.");
  if (file.size > about.max_picture_bytes) throw new Error(`${file.name} is larger than the limit of ${about.max_picture_bytes / 2 ** 20} MB.`);
  const form = new FormData();
  form.append("image", file);
  return form;
}

// What the results look like, beside them.
export function showExample() {
  const { picture, like, from, to } = address();
  const src = like ? url(`videos/${encodeURIComponent(like)}/thumbnail`, { at: (+from + +to) / 2, slack: 0.4 * (to - from) }) : pictures.get(picture)?.src;
  if (!src) $("example").hidden = true;
  else if (src !== $("example").getAttribute("src") || $("example").naturalWidth) Object.assign($("example"), { src, hidden: false });
}

$("example").onerror = () => ($("example").hidden = true);
$("by-picture").onclick = () => $("picture").click();
$("picture").onchange = () => {
  if ($("picture").files.length) searchWith($("picture").files[0]);
  $("picture").value = "";
};
addEventListener("paste", (event) => {
  const file = [...event.clipboardData.files].find((each) => each.type.startsWith("image/"));
  const isText = event.target.matches?.("input") && event.clipboardData.getData("text/plain"); // Office copies both.
  if (!file || isText) return;
  event.preventDefault();
  searchWith(file);
});
on("heartbeat", () => {
  $("by-picture").hidden = !about.by_picture;
  $("similar").hidden = !about.by_moment;
});
