// The player. It takes the file as it is where it can, and a converted stream where not. It says why when it has neither.
import { $, latest, on } from "./common.js";
import { playConverted } from "./converted.js";
import { api, showError, url } from "./server.js";

const player = $("player");
const newestSource = latest();
let video; // id, duration_s, and whether the file itself has been tried in vain
let [time, stopAt, isWanted, isBroken] = [0, undefined, false, false]; // They outlast a source that fails.

export const playhead = () => (player.readyState ? player.currentTime : time);

export function openPlayer(id, duration_s, at) {
  const isOpen = video?.id === id && !isBroken;
  if (!isOpen) {
    unload();
    video = { id, duration_s, mustConvert: false };
  }
  seek(at);
  if (!isOpen) load();
}

export function closePlayer() {
  unload();
  video = undefined;
}

export function seek(at) {
  player.pause();
  [time, stopAt, isWanted] = [at, undefined, false];
  if (player.readyState) player.currentTime = at;
}

export function playSpan({ start, end }) {
  seek(start);
  [stopAt, isWanted] = [end, true];
  if (player.readyState) resume();
}

const resume = () => player.play().catch(() => {}); // What cannot be played is reported by the error event.

function unload() {
  newestSource();
  player.removeAttribute("src");
  player.load();
  $("changed").hidden = true;
  showFault(null);
}

async function load() {
  const [options, { id, duration_s, mustConvert }] = [newestSource(), video];
  const fail = (error) => options.signal.aborted || showFault(error);
  isBroken = false;
  try {
    const { file_type, stream_type } = await api(`videos/${id}/playback`, {}, options);
    showFault(null);
    if (file_type && !mustConvert && player.canPlayType(file_type)) player.src = url(`videos/${id}/file`);
    else playConverted(player, { id, duration_s, type: stream_type, playhead, ...options }).catch(fail);
    api(`videos/${id}/changed`, {}, options).then((hasChanged) => ($("changed").hidden = !hasChanged), () => {});
  } catch (error) {
    fail(error);
  }
}

function showFault(error) {
  isBroken = Boolean(error) && "status" in error; // The server's reasons can pass, so it is asked again.
  if (error) player.pause();
  for (const id of ["player", "playhead", "replay", "start-here", "end-here"]) $(id).hidden = Boolean(error);
  Object.assign($("unplayable"), { hidden: !error, textContent: error?.message ?? "" });
  if (error?.status === 401) showError(error);
}

// The browser gives the same error for a codec, a lost network and a refusal. Asking the server tells them apart.
function giveUpOnSource() {
  if (!video) return;
  if (player.src.startsWith("blob:")) return showFault(new Error("This browser cannot play H.264 with AAC, which videos are converted to."));
  video.mustConvert = true;
  load();
}

player.addEventListener("error", giveUpOnSource);
player.addEventListener("loadedmetadata", () => {
  const keepsOtherTime = !player.src.startsWith("blob:") && !(Math.abs(player.duration - video.duration_s) < 1);
  if (!player.videoWidth || keepsOtherTime) return giveUpOnSource(); // One stray stamp would freeze the picture.
  player.currentTime = time;
  if (isWanted) resume();
});
player.addEventListener("play", () => (isWanted = true));
player.addEventListener("pause", () => player.paused && !player.error && player.readyState && (isWanted = false));
player.addEventListener("seeking", () => player.currentTime > stopAt && (stopAt = undefined));
player.addEventListener("timeupdate", () => {
  if (player.readyState && !player.error) time = player.currentTime;
  if (time >= stopAt) {
    player.pause();
    stopAt = undefined;
  }
});
on("heartbeat", () => video && isBroken && load());
