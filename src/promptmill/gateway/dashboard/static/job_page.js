// One job: its figures, and what can be done to it.
import { address } from "./address.js";
import { act, read } from "./api.js";
import { refreshCauses } from "./causes.js";
import { byId, enable, onPress, say } from "./dom.js";
import { counted, joined, moment, whole } from "./format.js";
import { isOver, showSummary } from "./job_summary.js";
import { refreshRows } from "./rows.js";

const REREAD_MS = 10000;
const BATCH_IS_FINAL = "A batch that has ended cannot be retried: make a new one of the lines that failed.";
const RUN_HAS_ITS_ROWS = "This is a run, which keeps its rows in its own state folder. It is listed while it uses the pool.";
const CANCELLED = "Cancelled. The rows that have finished are kept.";
const underWay = new Set();
let job = null;

const isBatch = () => job.origin === "http";

export async function refreshJob() {
  const id = address().job;
  if (job?.id !== id) leaveJob();
  try {
    if (!/^[0-9a-f]{32}$/.test(id)) throw { status: 404 };
    job = await read(`jobs/${id}`);
    showJob();
    // Rows are read again when the counts move. A retry from elsewhere may leave them as they were, hence the clock.
    const version = [id, job.state, job.total, job.completed, job.failed, Math.floor(Date.now() / REREAD_MS)].join();
    await Promise.all([refreshRows(job, version), refreshCauses(job, version)]);
  } catch (error) {
    if (error.status !== 404) throw error;
    leaveJob();
    byId("no-job").hidden = false;
    return null;
  }
  return job;
}

export function leaveJob() {
  job = null;
  byId("job-parts").hidden = byId("no-job").hidden = true;
  byId("confirm").close();
  tell("");
}

function showJob() {
  byId("job-parts").hidden = false;
  showSummary(byId("summary"), job);
  const facts = joined(
    job.batch && `batch status: ${job.batch.status}`,
    `${whole(job.completed)} answered`,
    `${whole(job.cut_off)} of them cut off`,
    `${whole(job.failed)} failed`,
    counted(job.prompt_tokens, "prompt token"),
    job.expires_at && `kept until ${moment(job.expires_at)}`,
  );
  say(byId("facts"), facts);
  if (byId("outcome").textContent === CANCELLED && job.state !== "cancelled") tell(""); // Someone has resumed it.
  const isHalted = ["cancelled", "stopped"].includes(job.state), isFinal = isBatch() && isOver(job);
  enable(byId("cancel"), !isOver(job));
  const isRun = job.kind === "live";
  enable(byId("retry"), (job.failed > 0 || isHalted) && !isFinal && !isRun);
  for (const name of ["delete", "download"]) enable(byId(name), !isRun);
  say(byId("retry"), isHalted && !isFinal ? "Resume, and retry failed rows" : "Retry failed rows");
  say(byId("hint"), isRun ? RUN_HAS_ITS_ROWS : isFinal && job.completed < job.total ? BATCH_IS_FINAL : "");
}

function tell(text, isBad = false) {
  say(byId("outcome"), text);
  byId("outcome").className = isBad ? "bad" : "";
}

function confirmed(verb, consequence) {
  const dialog = byId("confirm");
  say(byId("question"), `${verb} ${job.name}?`);
  say(byId("consequence"), consequence);
  say(byId("yes"), `${verb} the job`);
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue === "yes")));
}

// An action gets the job's path, and returns what to say about it.
function offer(name, action) {
  onPress(byId(name), async (event) => {
    const { id } = job, key = `${name} ${id}`;
    // A second press would find nothing left to do, and its report would replace the true one.
    if (event.detail > 1 || underWay.has(key)) return;
    underWay.add(key);
    tell("");
    const said = await action(`jobs/${id}`).then(
      (text) => [text ?? ""],
      (error) => [`Could not ${name}: ${error.message}`, true],
    );
    underWay.delete(key);
    if (job?.id === id) tell(...said);
    dispatchEvent(new Event("refresh"));
  });
}

offer("cancel", async (path) => {
  if (isBatch() && !(await confirmed("Cancel", "Its finished lines are kept, but a batch cannot be resumed."))) return;
  const { state } = await act("POST", `${path}/cancel`);
  return state === "cancelled" ? CANCELLED : `Nothing was cancelled, since the job had already ${state}.`;
});

offer("retry", async (path) => {
  tell("Retrying…");
  const { resumed, failed, retried } = await act("POST", `${path}/retry`);
  const sentences = [
    resumed !== null && `Resumed, with ${counted(resumed, "unfinished row")}.`,
    retried && `${counted(retried, "failed row")} will run again.`,
    retried < failed && `${counted(failed - retried, "row")} could not be read, and must be mended in the input.`,
  ];
  return sentences.filter(Boolean).join(" ") || "No failed row was left to run again.";
});

offer("delete", async (path) => {
  if (!(await confirmed("Delete", whatDeletingLoses()))) return;
  await act("DELETE", path);
  location.replace(byId("back").href);
});

function whatDeletingLoses() {
  const loss = `This removes its ${counted(job.total, "row")}, with the answers, for good.`;
  if (job.batch?.has_ended) return `${loss} The batch's files stay.`;
  const files = job.batch ? " The batch has no result files yet, and will get none." : "";
  return loss + files + (isOver(job) ? "" : " Cancel stops it and keeps the answers.");
}

offer("download", async (path) => {
  const format = byId("format").value, { url } = await act("POST", `${path}/download`, { format });
  Object.assign(document.createElement("a"), { href: url, download: "" }).click();
  return "The download of the rows that have finished has started.";
});
