// The pool as a whole: its figures, its plot and its workers.
import { read } from "./api.js";
import { badge, byId, fill, part, say, showList } from "./dom.js";
import { compact, counted, duration, joined, moment, percent, whole } from "./format.js";
import { plot } from "./plot.js";

const HISTORY = 900, FRESH_S = 4, TROUBLES = ["lost", "restarting", "stuck"];
let samples = [], pointerX = null, clockAheadS = 0, firstStartedAt = null;

const gatewayTime = () => Date.now() / 1000 + clockAheadS;
const stateOf = (worker) => worker.trouble?.kind ?? worker.state;

export async function refreshPool() {
  const state = await read("state", { since: samples.at(-1)?.time ?? 0 });
  clockAheadS = state.time - Date.now() / 1000;
  samples = [...samples, ...state.history].slice(-HISTORY);
  showFigures(state);
  showWorkers(state);
  showNotices(state);
  say(byId("models"), joined(...state.models.map((model) => model.name)));
  return state;
}

export function showPlot() {
  say(byId("reading"), plot(byId("plot"), samples, gatewayTime(), byId("series").value, pointerX));
}

function showFigures(state) {
  const { totals, caller } = state;
  const rates = state.time - samples.at(-1)?.time < FRESH_S && samples.at(-1);
  const cached = totals.prompt_tokens ? percent(totals.cached_tokens / totals.prompt_tokens) : "–";
  const own = caller?.tenant ? `Tenant ${caller.tenant}` : "Whole pool";
  const since = `Whole pool, since the broker started at ${moment(state.broker.started_at)}`;
  const speed = rates ? [whole(rates.output_tokens), `${compact(rates.completed)} requests a second`] : ["–", "not known yet"];
  showFigure("speed", ...speed, "Whole pool, over the last 5 s");
  showFigure("backlog", whole(state.backlog), backlogNote(state), `${own}, ${counted(state.live_calls, "live call")} included`);
  showFigure("done", whole(totals.completed), `${whole(totals.failed)} failed · ${whole(totals.retries)} retried`, since);
  showFigure("cache", cached, `${compact(totals.cached_tokens)} of ${compact(totals.prompt_tokens)}`, since);
  say(byId("jobs-scope"), own);
}

// A restart is mentioned for as long as the plot, with a sample a second, reaches back to it.
function showNotices({ models, broker }) {
  firstStartedAt ??= broker.started_at;
  const notices = models.filter((model) => model.paused || model.sleeping).map((model) => {
    const who = models.length > 1 ? model.name : "The pool";
    return `${who} is ${model.sleeping ? "asleep. Nothing runs until it is woken" : "paused. Nothing starts until it is resumed"}.`;
  });
  if (broker.started_at !== firstStartedAt && broker.time - broker.started_at < HISTORY) {
    notices.push(`The broker restarted at ${moment(broker.started_at)}, so the totals began again. Stored jobs keep their rows.`);
  }
  say(byId("notice"), notices.join("\n"));
}

function backlogNote({ backlog, unserved, held_back: heldBack, seconds_left: seconds }) {
  const left = seconds !== null && `${unserved || heldBack ? "the other" : "the"} jobs end in about ${duration(seconds)}`;
  const note = joined(unserved && `${whole(unserved)} have no worker`, heldBack && `${whole(heldBack)} wait for the pool to resume`, left);
  return note || (backlog ? "waiting or running" : "nothing waits");
}

function showFigure(id, figure, note, scope) {
  say(byId(id), figure);
  say(byId(`${id}-note`), note);
  say(byId(`${id}-scope`), scope);
}

function showWorkers({ workers, broker }) {
  const count = (state) => workers.filter((worker) => stateOf(worker) === state).length;
  const others = [...new Set(workers.map(stateOf))].filter((state) => state !== "ready").sort();
  const isResting = !count("ready") && others.some((state) => ["paused", "asleep"].includes(state));
  const ready = !isResting && `${count("ready")} of ${workers.length} ready`;
  const summary = joined(ready, ...others.map((state) => `${count(state)} ${state}`));
  say(byId("workers-note"), workers.length ? summary : "");
  say(byId("unwell"), TROUBLES.some(count) ? `Workers: ${summary}` : "");
  byId("no-workers").hidden = workers.length > 0;
  workers.sort((a, b) => !a.trouble - !b.trouble || a.rank - b.rank);
  showList(byId("workers"), "worker", workers, (worker) => worker.id, (node, worker) => showWorker(node, worker, broker.time));
}

function showWorker(node, worker, now) {
  const { trouble, last_loss: loss } = worker, waiting = Math.max(0, worker.requests - worker.running);
  const when = (time) => `${moment(time)} (${duration(now - time)} ago)`;
  say(part(node, "id"), joined(worker.id, worker.gpus.length && `GPU ${worker.gpus.join(",")}`));
  part(node, "id").title = `${worker.model} on ${worker.host}, process ${worker.pid}`;
  badge(part(node, "state"), stateOf(worker));
  part(node, "work").hidden = trouble?.kind === "lost";
  say(part(node, "load"), worker.requests ? `${whole(worker.running)} running, ${whole(waiting)} waiting` : "idle");
  say(part(node, "cache"), `KV cache ${percent(worker.cache_usage)}`);
  fill(part(node, "usage"), worker.cache_usage);
  say(part(node, "error"), trouble ? `Since ${when(trouble.since)}: ${trouble.cause}` : (worker.error ?? ""));
  const losses = `Lost ${counted(worker.losses, "time")}`;
  say(part(node, "past"), trouble ? (worker.losses > 1 ? losses : "") : loss ? `${losses}, last at ${when(loss.at)}: ${loss.cause}` : "");
}

function point(x) {
  pointerX = x;
  showPlot();
}

byId("plot").onpointermove = (event) => point(event.clientX - byId("plot").getBoundingClientRect().left);
byId("plot").onpointerleave = () => point(null);
byId("series").onchange = showPlot;
