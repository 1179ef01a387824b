// Whatever comes from the pool is set as textContent, never as markup.
import { compact, counted, duration, percent, whole } from "./format.js";
import { plot } from "./plot.js";

const POLL_MS = 1000, PATIENCE_MS = 15000, HISTORY = 900;
const byId = (id) => document.getElementById(id);
const part = (node, name) => node.querySelector(`[data-${name}]`);
let history = [], pointerX = null;

async function fetchJson(path) {
  const headers = sessionStorage.token ? { Authorization: `Bearer ${encodeURIComponent(sessionStorage.token)}` } : {};
  const response = await fetch(path, { headers, signal: AbortSignal.timeout(PATIENCE_MS) }).catch(() => {
    throw new Error("the gateway does not answer");
  });
  const body = await response.json();
  if (!response.ok) throw Object.assign(new Error(body.error.message), { needsToken: [401, 403].includes(response.status) });
  return body;
}

// Text that has not changed is left alone, so that it can be selected and copied.
function say(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

function badge(node, state) {
  say(node, state);
  node.className = `badge ${state}`;
}

function fill(bar, share) {
  bar.style.width = `${100 * (share || 0)}%`;
}

// Each item keeps its node from one poll to the next, and with it the focus and an open list of failures.
function showList(list, template, items, show) {
  const nodes = new Map([...list.children].map((node) => [node.dataset.key, node]));
  items.forEach((item, position) => {
    const node = nodes.get(item.id) ?? byId(template).content.firstElementChild.cloneNode(true);
    node.dataset.key = item.id;
    if (list.children[position] !== node) list.insertBefore(node, list.children[position] ?? null);
    show(node, item);
  });
  while (list.children.length > items.length) list.lastElementChild.remove();
  byId(`no-${list.id}`).hidden = items.length > 0;
}

function showWorker(node, worker) {
  const gpus = worker.gpus.length ? ` · GPU ${worker.gpus.join(",")}` : "";
  say(part(node, "id"), worker.id + gpus);
  part(node, "id").title = `${worker.model} on ${worker.host}, process ${worker.pid}`;
  badge(part(node, "state"), worker.state);
  const waiting = Math.max(0, worker.requests - worker.running);
  say(part(node, "load"), worker.requests ? `${whole(worker.running)} running, ${whole(waiting)} waiting` : "idle");
  say(part(node, "cache"), `KV cache ${percent(worker.cache_usage)}`);
  fill(part(node, "usage"), worker.cache_usage);
  say(part(node, "error"), worker.error ?? "");
}

function outlook(job) {
  if (job.waiting_for) return `waiting for ${job.waiting_for}`;
  if (job.state !== "running") return counted(job.output_tokens, "output token");
  if (job.completed + job.failed === job.total) return "open for more rows";
  return job.seconds_left === null ? "" : `${duration(job.seconds_left)} left`;
}

function showJob(node, job) {
  const ended = job.completed + job.failed;
  const about = [job.tenant !== "admin" && job.tenant, job.model, `made ${duration(Date.now() / 1000 - job.created_at)} ago`];
  if (job.priority) about.push(`priority ${job.priority}`);
  if (job.state === "running" && job.limited_by) about.push(`limited by ${job.limited_by}`);
  say(part(node, "name"), (part(node, "name").title = job.name));
  say(part(node, "about"), about.filter(Boolean).join(" · "));
  badge(part(node, "state"), job.state);
  fill(part(node, "completed"), job.completed / job.total);
  fill(part(node, "lost"), job.failed / job.total);
  fill(part(node, "running"), job.running / job.total);
  say(part(node, "count"), `${whole(ended)} of ${whole(job.total)} · ${percent(ended / job.total || 0)}`);
  say(part(node, "left"), outlook(job));

  const button = part(node, "failed"), failures = part(node, "failures");
  say(button, `${whole(job.failed)} failed`);
  button.hidden = !job.failed;
  failures.hidden ||= !job.failed;
  button.onclick = () => {
    failures.hidden = !failures.hidden;
    button.ariaExpanded = String(!failures.hidden);
    if (!failures.hidden) showFailures(node, job, 0);
  };
}

async function showFailures(node, job, start) {
  const rows = part(node, "rows"), more = part(node, "more");
  more.hidden = true;
  const page = await fetchJson(`dashboard/jobs/${job.id}/failures?start=${start}`).catch((error) => ({
    rows: [{ message: `Cannot read them: ${error.message}` }],
    next: null,
  }));
  if (start === 0) rows.replaceChildren();
  for (const failure of page.rows) {
    const row = rows.insertRow();
    for (const key of ["where", "custom_id", "code", "message"]) row.insertCell().textContent = failure[key] ?? "–";
  }
  more.hidden = page.next === null;
  more.onclick = () => showFailures(node, job, page.next);
}

function showFigure(id, figure, note) {
  say(byId(id), figure);
  say(byId(`${id}-note`), note);
}

function showPlot() {
  say(byId("reading"), plot(byId("plot"), history, byId("series").value, pointerX));
}

function show(state) {
  const { totals, workers, jobs } = state;
  history = [...history, ...state.history].slice(-HISTORY);
  const rates = history.at(-1) ?? { output_tokens: 0, completed: 0 };
  const left = state.backlog && rates.completed ? `${duration(state.backlog / rates.completed)} at this pace` : "";
  const cached = totals.prompt_tokens ? percent(totals.cached_tokens / totals.prompt_tokens) : "–";
  showFigure("speed", whole(rates.output_tokens), `${compact(rates.completed)} requests a second`);
  showFigure("backlog", whole(state.backlog), left || (state.backlog ? "waiting or running" : "nothing waits"));
  showFigure("done", whole(totals.completed), `${whole(totals.failed)} failed · ${whole(totals.retries)} retried`);
  showFigure("cache", cached, `${compact(totals.cached_tokens)} of ${compact(totals.prompt_tokens)}`);
  showPlot();

  const ready = workers.filter((worker) => worker.state === "ready").length;
  say(byId("models"), state.models.map((model) => model.name).join(" · "));
  say(byId("workers-note"), workers.length ? `${ready} of ${workers.length} ready` : "");
  showList(byId("workers"), "worker", workers.sort((a, b) => a.rank - b.rank), showWorker);

  const shown = jobs.length < state.stored_jobs ? `${jobs.length} of ` : "";
  say(byId("jobs-note"), `${shown}${counted(state.stored_jobs, "stored job")} · ${counted(state.live_calls, "live call")}`);
  showList(byId("jobs"), "job", jobs, showJob);
  document.title = state.backlog ? `${compact(state.backlog)} to go · promptmill` : "promptmill";
}

function showLink(error) {
  const needsToken = Boolean(error?.needsToken);
  byId("sign-in").hidden = !needsToken;
  document.querySelector("main").hidden = needsToken;
  badge(byId("link"), needsToken ? "locked" : error ? "offline" : "connected");
  document.querySelector("main").classList.toggle("stale", Boolean(error));
  byId("trouble").hidden = !error || (needsToken && !sessionStorage.token);
  if (!error) return;
  say(byId("trouble"), `${needsToken ? "Refused" : "These figures are old"}: ${error.message}`);
  document.title = `${byId("link").textContent} · promptmill`;
}

async function poll() {
  try {
    show(await fetchJson(`dashboard/state?since=${history.at(-1)?.time ?? 0}`));
    showLink(null);
  } catch (error) {
    showLink(error);
  }
  setTimeout(poll, POLL_MS);
}

function point(x) {
  pointerX = x;
  showPlot();
}

byId("plot").onpointermove = (event) => point(event.clientX - byId("plot").getBoundingClientRect().left);
byId("plot").onpointerleave = () => point(null);
byId("sign-in").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.token = byId("token").value.trim();
  byId("token").value = "";
};
byId("series").onchange = window.onresize = showPlot;
poll();
