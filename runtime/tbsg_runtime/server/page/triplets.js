// The chosen moment's triplets: a list, and their boxes over the picture as it plays.
import { $, button, element, latest, span } from "./common.js";
import { seek } from "./player.js";
import { api } from "./server.js";

const COLOURS = 8;
const SAME_THING = 0.1; // the least overlap of a box with its place in the next frame
const ROOM_ABOVE = 0.12; // of the picture, for a label
const PARTS = ["subject", "object"];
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

const now = ({ boxes }) => boxes.filter((each) => each.start <= player.currentTime && player.currentTime < each.end);

// A box is exact at one time. From there it glides to where its thing is seen next, and if it is not, it fades.
function glided(name, edges, pair) {
  const ahead = player.currentTime - pair.time;
  const isNext = (each) => (each.time - pair.time) * ahead > 0 && Math.abs(each.time - pair.time) < 1.5 * (pair.end - pair.start);
  const seen = (triplet, part) => (triplet[part] === name ? triplet.boxes.filter(isNext).map((each) => ({ time: each.time, edges: each[part] })) : []);
  const [next] = triplets.flatMap((each) => PARTS.flatMap((part) => seen(each, part))).sort((one, other) => shared(other.edges, edges) - shared(one.edges, edges));
  if (!next || shared(next.edges, edges) < SAME_THING) return [edges, 1 - (1.4 * Math.abs(ahead)) / (pair.end - pair.start)];
  return [edges.map((edge, side) => edge + (ahead / (next.time - pair.time)) * (next.edges[side] - edge)), 1];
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
      const [label] = PARTS.map((part) => {
        const key = `${triplet[part]} ${pair[part]}`;
        if (!things.has(key)) things.set(key, box(triplet[part], colour, ...glided(triplet[part], pair[part], pair)));
        return things.get(key).firstChild;
      });
      const said = `${triplet.predicate} ${triplet.object}`;
      if (![...label.children].some((each) => each.textContent === said)) label.append(element("span", said, colour));
    }
  });
  const scale = Math.min(clientWidth / videoWidth, clientHeight / videoHeight) || 0; // The player leaves bars beside the picture.
  Object.assign($("boxes").style, { width: `${scale * videoWidth}px`, height: `${scale * videoHeight}px` });
  $("boxes").replaceChildren(...things.values());
}

function box(name, colour, [left, top, right, bottom], opacity) {
  const [thing, percent] = [element("div", "", colour), (share) => `${100 * share}%`];
  Object.assign(thing.style, { left: percent(left), top: percent(top), width: percent(right - left), height: percent(bottom - top), opacity });
  thing.appendChild(element("p", "", top > ROOM_ABOVE ? "above" : "")).append(element("b", name));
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
