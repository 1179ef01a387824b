// A page of a job's inputs and answers.
import { address, change, choose, position } from "./address.js";
import { read } from "./api.js";
import { badge, byId, enable, onPress, part, say, showList } from "./dom.js";
import { joined } from "./format.js";

let listed = null, shown = null;
let starts = []; // of the pages seen, since the broker can only look forward from a row

export async function refreshRows(job, version) {
  const fields = address(), start = position(fields.start), show = choose(byId("show"), fields.show);
  if (listed !== `${job.id} ${show}`) {
    [listed, shown, starts] = [`${job.id} ${show}`, null, []];
    byId("rows").replaceChildren();
    byId("no-rows").hidden = true;
  }
  if (shown === `${version} ${start}`) return;
  const { rows, next } = await read(`jobs/${job.id}/rows`, { show, start });
  shown = `${version} ${start}`;
  if (!starts.includes(start)) starts.push(start);
  showList(byId("rows"), "row", rows, (row) => row.index, showRow);
  byId("no-rows").hidden = rows.length > 0;
  if (document.activeElement !== byId("start")) byId("start").value = start;
  enable(byId("rows-previous"), start > 0);
  enable(byId("rows-next"), next !== null);
  onPress(byId("rows-previous"), () => change({ start: Math.max(0, ...starts.filter((each) => each < start)) }));
  onPress(byId("rows-next"), () => change({ start: next }));
}

function showRow(node, row) {
  say(part(node, "where"), row.where);
  say(part(node, "id"), row.custom_id ?? "");
  badge(part(node, "outcome"), row.outcome);
  say(part(node, "input"), row.input);
  say(part(node, "answer"), joined(row.code, row.answer));
  part(node, "answer").classList.toggle("bad", row.outcome === "failed");
}

byId("show").onchange = () => change({ show: byId("show").value, start: 0 });
byId("start").onchange = () => change({ start: position(byId("start").value) });
