// Training on the marks: its progress, the held-out accuracy before and after, and the way back.
import { view } from "./address.js";
import { $, count, element, on } from "./common.js";
import { action, api, showError } from "./server.js";

const WORDS = {
  "R1@0.3": "First answer roughly right",
  "R1@0.5": "First answer right",
  "R1@0.7": "First answer exact",
  mIoU: "Mean overlap",
};

function show({ state, note, report, improved }) {
  const isRunning = state === "running";
  $("improve").disabled = $("switch-back").disabled = isRunning;
  [$("training").hidden, $("switch-back").hidden, $("report").hidden] = [!isRunning, !improved, !report];
  const words = isRunning ? `${note} You can go on searching.` : note || report?.verdict || "";
  if ($("verdict").textContent !== words) $("verdict").textContent = words;
  $("verdict").className = state === "failed" ? "failed" : "";
  if (!report) return;
  $("report").caption.textContent = `${count(report.sentences, "sentence")} in ${count(report.videos, "video")}, each held out in turn`;
  const rows = Object.keys(report.before).map((metric) => {
    const line = element("tr");
    const cells = [report.before, report.after].map((scores) => element("td", `${scores[metric].toFixed(1)}%`));
    line.append(element("th", `${WORDS[metric]} (${metric})`), ...cells);
    return line;
  });
  $("report").tBodies[0].replaceChildren(...rows);
}

const poll = () => view() === "marks" && api("improve").then(show, showError);

$("improve").onclick = action(async () => show(await api("improve", {}, { method: "POST" })));
$("switch-back").onclick = action(async () => show(await api("improve/undo", {}, { method: "POST" })));
on("heartbeat", poll);
on("address", poll);
