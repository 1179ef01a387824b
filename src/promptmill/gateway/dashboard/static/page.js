// Polls for the view that the address names, and shows who is signed in and whether the pool answers.
import { address } from "./address.js";
import { dropReads } from "./api.js";
import { badge, byId, say } from "./dom.js";
import { compact, joined } from "./format.js";
import { refreshList } from "./job_list.js";
import { leaveJob, refreshJob } from "./job_page.js";
import { refreshPool, showPlot } from "./pool.js";

const POLL_MS = 1000;
let timer = null, turn = 0, openJob = address().job, hasShownData = false;
const listening = new AbortController();

async function refresh() {
  const mine = ++turn;
  clearTimeout(timer);
  dropReads();
  byId("overview").hidden = Boolean(openJob);
  byId("job-page").hidden = !openJob;
  try {
    const view = openJob ? refreshJob() : refreshList();
    const [state, job] = await Promise.all([refreshPool(), view]);
    if (mine !== turn) return;
    showConnected(state, job);
  } catch (error) {
    if (mine !== turn) return;
    // The token was revoked. Only a new page is sure to hold nothing that it was shown.
    if (needsToken(error) && hasShownData) return leave(() => location.reload());
    showTrouble(error);
  }
  showPlot();
  timer = setTimeout(refresh, POLL_MS);
}

function showConnected({ caller, backlog }, job) {
  hasShownData = true;
  showLink("connected", "");
  byId("account").hidden = !caller;
  say(byId("caller"), caller ? `Signed in as ${caller.name} (${caller.tenant ? `tenant ${caller.tenant}` : "all tenants"})` : "");
  document.title = joined(job ? job.name : backlog && `${compact(backlog)} to go`, "promptmill");
}

// The next page may take long to come. A poll meanwhile would find no nodes, or would start that load all over again.
function leave(navigate) {
  turn++;
  clearTimeout(timer);
  dropReads();
  listening.abort();
  document.body.replaceChildren(); // or the Back button could bring this page back as it is
  navigate();
}

const needsToken = (error) => [401, 403].includes(error.status);

function showTrouble(error) {
  if (needsToken(error)) showLink("locked", sessionStorage.token ? `Refused: ${error.message}` : "");
  else showLink("offline", `${hasShownData ? "These figures are old" : "Cannot show the pool"}: ${error.message}`);
  document.title = `${byId("link").textContent} · promptmill`;
}

function showLink(state, trouble) {
  badge(byId("link"), state);
  say(byId("trouble"), trouble);
  byId("sign-in").hidden = state !== "locked";
  byId("main").hidden = !hasShownData || state === "locked";
  byId("main").classList.toggle("stale", state === "offline");
}

// The link that was followed is about to be hidden, so the focus goes to the new view.
function follow() {
  const left = openJob;
  openJob = address().job;
  if (left !== openJob) leaveJob();
  refresh();
  if (left === openJob) return;
  if (openJob) scrollTo(0, 0);
  const entry = [...byId("jobs").children].find((node) => node.dataset.key === left);
  (openJob ? byId("back") : (entry?.querySelector("a") ?? byId("jobs-card"))).focus();
}

byId("sign-in").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.token = byId("token").value.trim();
  byId("token").value = "";
  refresh();
};
byId("sign-out").onclick = () => {
  sessionStorage.clear();
  leave(() => location.replace(location.pathname));
};
for (const [event, listener] of Object.entries({ hashchange: follow, refresh, resize: showPlot })) {
  addEventListener(event, listener, { signal: listening.signal });
}
addEventListener("pageshow", (event) => event.persisted && location.reload());
refresh();
