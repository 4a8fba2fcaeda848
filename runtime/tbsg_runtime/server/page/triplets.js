// The chosen moment's triplets: a list, and their boxes over the picture as it plays.
import { $, button, element, latest, span } from "./common.js";
import { seek } from "./player.js";
import { api } from "./server.js";

const COLOURS = 8;
const SAME_THING = 0.2; // the least overlap of a box with its place in the next frame
const player = $("player");
const newest = latest();
let [triplets, only] = [[], null];

export async function loadTriplets({ video, start, end }) {
  show([]);
  show(await api(`videos/${video}/triplets`, { start, end }, newest()));
}

function show(found) {
  [triplets, only, $("graph").hidden] = [found, null, !found.length];
  $("show-boxes").parentElement.hidden = !found.some((each) => each.boxes.length);
  $("triplets").replaceChildren(...found.map(listed));
  draw();
}

// Choosing one shows it alone, at a time when it holds.
function listed(triplet, place) {
  const [row, words] = [element("li", "", `colour-${place % COLOURS}`), button(triplet.words, choose)];
  function choose() {
    only = only === triplet ? null : triplet;
    for (const each of $("triplets").querySelectorAll("button")) each.ariaPressed = each === words && Boolean(only);
    if (only && !now(only).length) seek(only.boxes[0]?.time ?? only.spans[0][0]);
    draw();
  }
  words.ariaPressed = false;
  row.append(words, element("span", triplet.spans.map((each) => span(...each)).join(", "), "quiet"));
  return row;
}

function shared(one, other) {
  const area = ([left, top, right, bottom]) => Math.max(0, right - left) * Math.max(0, bottom - top);
  const both = area(one.map((edge, side) => (side < 2 ? Math.max : Math.min)(edge, other[side])));
  return both / (area(one) + area(other) - both) || 0;
}

// A box is exact at one time. Between two such times it glides, if it is seen again nearby.
function now({ boxes }) {
  const time = player.currentTime;
  const near = boxes.filter((each) => Math.abs(each.time - time) <= each.end - each.start);
  return near.filter((each) => each.start <= time && time < each.end).map((pair) => {
    const others = near.filter((each) => (each.time - time) * (pair.time - time) < 0);
    const glide = (part) => {
      const [next] = others.toSorted((one, other) => shared(other[part], pair[part]) - shared(one[part], pair[part]));
      const share = next && shared(next[part], pair[part]) >= SAME_THING ? (time - pair.time) / (next.time - pair.time) : 0;
      return pair[part].map((edge, side) => (share ? edge + share * (next[part][side] - edge) : edge));
    };
    return { subject: glide("subject"), object: glide("object"), exact: pair };
  });
}

function draw() {
  const { videoWidth, videoHeight, clientWidth, clientHeight } = player;
  const isShown = Boolean(videoWidth) && $("show-boxes").checked;
  const things = new Map(); // One thing can be in several triplets, and gets one box.
  triplets.forEach((triplet, place) => {
    const pairs = isShown ? now(triplet) : [];
    const colour = `colour-${place % COLOURS}`;
    $("triplets").children[place].classList.toggle("now", pairs.length > 0);
    for (const pair of !only || only === triplet ? pairs : []) {
      const [subject] = ["subject", "object"].map((part) => {
        const key = `${triplet[part]} ${pair.exact[part]}`;
        return things.get(key) ?? things.set(key, box(triplet[part], pair[part], colour)).get(key);
      });
      const said = `${triplet.predicate} ${triplet.object}`;
      if (![...subject.children].some((each) => each.textContent === said)) subject.append(element("span", said, colour));
    }
  });
  const scale = Math.min(clientWidth / videoWidth, clientHeight / videoHeight) || 0; // The player leaves bars beside the picture.
  Object.assign($("boxes").style, { width: `${scale * videoWidth}px`, height: `${scale * videoHeight}px` });
  $("boxes").replaceChildren(...things.values());
}

function box(name, [left, top, right, bottom], colour) {
  const [thing, percent] = [element("div", "", colour), (share) => `${100 * share}%`];
  Object.assign(thing.style, { left: percent(left), top: percent(top), width: percent(right - left), height: percent(bottom - top) });
  thing.append(element("b", name));
  return thing;
}

let frame;
function followPlayback() {
  cancelAnimationFrame(frame);
  if (triplets.length) draw();
  if (!player.paused) frame = requestAnimationFrame(followPlayback);
}

for (const name of ["play", "seeked", "loadeddata", "resize", "emptied"]) player.addEventListener(name, followPlayback);
new ResizeObserver(draw).observe(player);
$("show-boxes").onchange = draw;
