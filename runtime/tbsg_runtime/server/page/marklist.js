// The list of marks, newest first, with their download and import.
import { view } from "./address.js";
import { $, button, count, element, on, span, middle } from "./common.js";
import { VERDICTS, deleteMark, loadMarks, marks } from "./marks.js";
import { fill, row } from "./rows.js";
import { about, action, api, download, whileBusy } from "./server.js";

const [PAGE, FAULTS_SHOWN] = [50, 5];
let most = PAGE;

function markRow(mark) {
  const buttons = about.read_only ? [] : [button("Delete", action(() => deleteMark(mark)), `Delete the mark “${mark.query}”`)];
  const item = row(mark, { name: mark.query, when: mark.label, picture: middle(mark) }, ...buttons);
  item.querySelector(".detail").append(
    mark.verdict === "absent" ? "" : `${span(mark.start, mark.end)} `,
    element("span", VERDICTS[mark.verdict], `verdict ${mark.verdict}`),
    mark.video ? "" : " · Its video has changed, or left the library.",
  );
  return item;
}

export function showMarks() {
  const wanted = $("marked").value.trim().toLowerCase();
  const found = marks.filter((mark) => `${mark.query} ${mark.label}`.toLowerCase().includes(wanted)).reverse();
  fill($("marks"), found.slice(0, most).map(markRow));
  $("more-marks").hidden = found.length <= most;
  $("no-marks").hidden = marks.length > 0;
  $("marked").hidden = $("download").disabled = !marks.length;
}

async function importFile(file) {
  const body = new FormData();
  body.append("file", file);
  const { added, known, faults } = await api("marks/import", {}, { method: "POST", body });
  const more = faults.length > FAULTS_SHOWN ? [`And ${faults.length - FAULTS_SHOWN} more.`] : [];
  $("imported").replaceChildren(
    element("li", `${count(added, "mark")} added from ${file.name}${known ? `, and ${known} there already` : ""}.`),
    ...[...faults.slice(0, FAULTS_SHOWN), ...more].map((fault) => element("li", fault, "failed")),
  );
  await loadMarks();
}

$("marked").oninput = showMarks;
$("more-marks").onclick = () => {
  most += PAGE;
  showMarks();
};
$("download").onclick = action(() => download("marks.jsonl"));
$("import").onclick = () => $("annotations").click();
$("annotations").onchange = action(async () => {
  const [file] = $("annotations").files;
  $("annotations").value = "";
  $("imported").replaceChildren();
  if (file) await whileBusy($("import"), "Importing…", () => importFile(file));
});
on("marks", () => {
  $("marks-tab").textContent = marks.length ? `Marks (${marks.length})` : "Marks";
  if (view() === "marks") showMarks();
});
