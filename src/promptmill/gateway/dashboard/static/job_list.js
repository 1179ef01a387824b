// Finding jobs by name and state, a page at a time.
import { address, change, choose, linkTo, position } from "./address.js";
import { read } from "./api.js";
import { byId, part, say, showList } from "./dom.js";
import { counted, whole } from "./format.js";
import { showSummary } from "./job_summary.js";
import { showPagers } from "./pager.js";

export async function refreshList() {
  const fields = address(), offset = position(fields.offset);
  const words = (fields.words ?? "").slice(0, byId("words").maxLength), state = choose(byId("state"), fields.state);
  if (byId("words").value !== words) byId("words").value = words;
  byId("back").href = linkTo(fields);

  const { jobs, matches, page_size: size } = await read("jobs", { words, offset, ...(state && { state }) });
  if (offset && !jobs.length) return change({ offset: 0 }, { replace: true });
  showList(byId("jobs"), "job", jobs, (job) => job.id, showJob);
  byId("no-jobs").hidden = Boolean(matches || words || state);
  byId("no-match").hidden = Boolean(matches) || !(words || state);
  const range = matches > size ? `${whole(offset + 1)} to ${whole(offset + jobs.length)} of ` : "";
  say(byId("jobs-note"), range + counted(matches, "job"));
  const previous = offset ? Math.max(0, offset - size) : null, next = offset + size < matches ? offset + size : null;
  showPagers(byId("jobs-card"), "offset", previous, next);
}

function showJob(node, job) {
  showSummary(node, job);
  part(node, "name").href = linkTo({ job: job.id });
  part(node, "failed").href = linkTo({ job: job.id, show: "failed" });
  part(node, "failed").hidden = !job.failed;
  say(part(node, "failed"), `${whole(job.failed)} failed`);
}

byId("words").oninput = () => change({ words: byId("words").value, offset: 0 }, { replace: true });
byId("state").onchange = () => change({ state: byId("state").value, offset: 0 });
