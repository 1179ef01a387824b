// A job's failures by cause. Each poll counts one part of them, so a million failed rows cost the broker no more.
import { address, linkTo } from "./address.js";
import { read } from "./api.js";
import { byId, part, say, showList } from "./dom.js";
import { counted, whole } from "./format.js";
import { goTo } from "./pager.js";

const MOST_SHOWN = 12;
let count = null, jobWithWholeCount = null;

export async function refreshCauses(job, version) {
  if (count?.job !== job.id || !job.failed) {
    count = jobWithWholeCount = null;
    byId("failures").hidden = true;
  }
  if (!job.failed) return;
  if (count?.next === null && count.version === version) return showCauses(job);
  // A row may fail anywhere, so every count begins at the first.
  const sofar = count && count.next !== null ? count : { job: job.id, version, causes: new Map(), next: 0 };
  const { causes, next } = await read(`jobs/${job.id}/causes`, { start: sofar.next });
  for (const cause of causes) {
    const known = sofar.causes.get(cause.key);
    if (known) known.count += cause.count;
    else sofar.causes.set(cause.key, cause);
  }
  count = { ...sofar, next };
  if (next === null) jobWithWholeCount = job.id;
  if (next === null || jobWithWholeCount !== job.id) showCauses(job);
}

function showCauses(job) {
  const causes = [...count.causes.values()].sort((a, b) => b.count - a.count);
  const rows = causes.reduce((sum, cause) => sum + cause.count, 0);
  const among = count.next === null ? counted(rows, "failed row") : `the first ${whole(rows)} of ${whole(job.failed)}, counting`;
  const some = causes.length > MOST_SHOWN ? `The commonest ${MOST_SHOWN} of ` : "";
  say(byId("causes-note"), `${some}${counted(causes.length, "cause")} in ${among}`);
  byId("failures").hidden = false;
  showList(byId("causes"), "cause", causes.slice(0, MOST_SHOWN), (cause) => cause.key, (node, cause) => {
    const link = part(node, "count");
    say(link, counted(cause.count, "row"));
    link.href = linkTo({ job: job.id, show: "failed", cause: cause.key, start: cause.first });
    link.ariaCurrent = String(address().cause === cause.key);
    link.onclick = () => goTo(byId("rows-card"));
    say(part(node, "code"), cause.code);
    say(part(node, "message"), cause.message);
  });
}
