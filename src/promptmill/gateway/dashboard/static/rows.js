// A page of a job's inputs and answers.
import { address, change, choose, linkTo, position } from "./address.js";
import { read } from "./api.js";
import { badge, byId, part, say, showList } from "./dom.js";
import { joined } from "./format.js";
import { showPagers } from "./pager.js";

let listed = null, shown = null;

export async function refreshRows(job, version) {
  const fields = address(), start = position(fields.start), show = choose(byId("show"), fields.show);
  const cause = (show === "failed" && fields.cause) || "", listing = `${job.id} ${show} ${cause}`;
  if (listed !== listing) {
    [listed, shown] = [listing, null];
    byId("rows").replaceChildren();
    byId("no-rows").hidden = true;
    byId("one-cause").hidden = !cause;
    byId("all-causes").href = linkTo({ job: job.id, show: "failed" });
    showPagers(byId("rows-card"), "start", null, null);
  }
  if (shown === `${version} ${start}`) return;
  const { rows, previous, next } = await read(`jobs/${job.id}/rows`, { show, start, cause });
  shown = `${version} ${start}`;
  showList(byId("rows"), "row", rows, (row) => row.index, showRow);
  byId("no-rows").hidden = rows.length > 0;
  say(byId("no-rows"), next === null ? "There are no such rows." : "There are none near this index. Next looks further.");
  if (document.activeElement !== byId("start")) byId("start").value = start;
  showPagers(byId("rows-card"), "start", previous, next);
}

function showRow(node, row) {
  say(part(node, "where"), row.where);
  say(part(node, "id"), row.id);
  badge(part(node, "outcome"), row.outcome);
  say(part(node, "input"), row.input);
  say(part(node, "answer"), joined(row.code, row.answer));
  part(node, "answer").classList.toggle("bad", row.outcome === "failed");
}

byId("show").onchange = () => change({ show: byId("show").value, start: 0, cause: "" });
byId("start").onchange = () => change({ start: position(byId("start").value) });
