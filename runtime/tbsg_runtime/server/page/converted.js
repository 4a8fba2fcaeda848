// Feed a player from the server's converter: a stretch at a time, from wherever the playhead is.
import { pause } from "./common.js";
import { call, cutOff } from "./server.js";

const [STRETCH_S, AHEAD_S, BEHIND_S] = [20, 8, 30];
const NEAR_S = 0.25;
const Source = globalThis.MediaSource ?? globalThis.ManagedMediaSource;

const next = (target, name, signal) => new Promise((resolve) => target.addEventListener(name, resolve, { once: true, signal }));

// Runs until `signal` aborts, or it fails.
export async function playConverted(player, { id, duration_s, type, playhead, signal }) {
  if (!Source?.isTypeSupported(type)) throw new Error("This browser can play neither the file nor H.264, which it would be converted to.");
  const source = new Source();
  player.disableRemotePlayback = true; // Safari on a phone asks for this.
  player.src = URL.createObjectURL(source);
  await next(source, "sourceopen", signal);
  URL.revokeObjectURL(player.src);
  source.duration = duration_s;
  const buffer = source.addSourceBuffer(type);
  let [from, until, loading, wake] = [Infinity, 0, undefined, undefined]; // `until` has been asked for

  const bufferedTo = () => (buffer.buffered.length ? buffer.buffered.end(buffer.buffered.length - 1) : 0);
  const placeFor = (time) => Math.max(0, Math.min(Math.floor(time * 1000) / 1000, duration_s - NEAR_S));

  async function update(change) {
    change();
    await next(buffer, "updateend");
  }

  function isAtHand(time) {
    const { buffered } = buffer;
    const ranges = Array.from({ length: buffered.length }, (_, index) => [buffered.start(index), buffered.end(index)]);
    const isLastPart = source.readyState === "ended" && time >= ranges.at(-1)?.[0];
    const isComing = loading && from <= time && time <= Math.max(from, ranges.at(-1)?.[1] ?? 0) + NEAR_S;
    return isComing || isLastPart || ranges.some(([start, end]) => start - 0.05 <= time && time <= end + NEAR_S);
  }

  async function append(start, stop) {
    const end = Math.min(duration_s, start + STRETCH_S);
    const response = await call(`videos/${id}/stream`, { start, end }, { signal: stop });
    if (source.readyState === "open") buffer.abort(); // The last stretch may have been left half-way.
    [buffer.timestampOffset, buffer.appendWindowStart] = [start, Math.max(0, start - 0.001)];
    const reader = response.body.getReader();
    for (let part; !(part = await reader.read().catch(cutOff)).done; ) await update(() => buffer.appendBuffer(part.value));
    const reached = bufferedTo();
    if (reached < Math.min(start + NEAR_S, end - 1)) throw new Error("The file cannot be decoded at this place.");
    until = reached < end - 1 ? reached : end; // If it stopped short, the next answer says why.
    if (until === duration_s) source.endOfStream();
  }

  const onTime = () => {
    if (player.seeking && loading && !isAtHand(playhead())) loading.abort();
    wake?.();
  };
  for (const name of ["seeking", "timeupdate", "waiting"]) player.addEventListener(name, onTime, { signal });
  signal.addEventListener("abort", () => (loading?.abort(), wake?.()));

  while (!signal.aborted) {
    const time = playhead();
    const isJump = until <= from || !isAtHand(time);
    if (!isJump && (until === duration_s || until - time > AHEAD_S)) {
      await new Promise((resolve) => (wake = resolve));
      continue;
    }
    if (isJump) from = until = placeFor(time);
    loading = new AbortController();
    try {
      const unwanted = isJump ? Infinity : time - BEHIND_S;
      if (buffer.buffered.length && unwanted > 0) await update(() => buffer.remove(0, unwanted));
      if (source.readyState === "open" && source.duration < duration_s) source.duration = duration_s;
      await append(until, loading.signal);
      if (isJump && playhead() === time && !isAtHand(time)) throw new Error("The file cannot be decoded at this place.");
    } catch (error) {
      if (error.status === 429) await pause(300);
      else if (error.name !== "AbortError") throw error;
      // The last part may have reached the new playhead. Removing it under the seek would leave the old picture on screen.
      else if (!signal.aborted) until = placeFor(bufferedTo());
    }
    loading = undefined;
  }
}
