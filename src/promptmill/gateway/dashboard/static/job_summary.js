// A job's name, state and progress, which look the same in the list and on its own page.
import { badge, fill, part, say } from "./dom.js";
import { counted, duration, joined, moment, percent, whole } from "./format.js";

const STOPPED = "too many of its rows killed the engine";

export const isOver = (job) => !["running", "waiting"].includes(job.state);

export function showSummary(node, job) {
  const ended = job.completed + job.failed;
  const about = joined(
    job.tenant !== "admin" && job.tenant,
    job.model,
    `made ${moment(job.created_at)}`,
    job.priority && `priority ${job.priority}`,
    job.state === "running" && job.limited_by && `limited by ${job.limited_by}`,
  );
  say(part(node, "name"), job.name);
  say(part(node, "about"), about);
  badge(part(node, "state"), job.ended_as ?? job.state);
  fill(part(node, "completed"), job.completed / job.total);
  fill(part(node, "lost"), job.failed / job.total);
  fill(part(node, "running"), job.running / job.total);
  say(part(node, "count"), `${whole(ended)} of ${whole(job.total)} · ${percent(ended / job.total || 0)}`);
  say(part(node, "left"), outlook(job));
  say(part(node, "reason"), job.batch?.reason ?? (job.state === "stopped" ? STOPPED : ""));
}

function outlook(job) {
  if (job.waiting_for) return `waiting for ${job.waiting_for}`;
  if (isOver(job)) return counted(job.output_tokens, "output token");
  if (job.completed + job.failed === job.total) return "open for more rows";
  return job.seconds_left === null ? "" : `about ${duration(job.seconds_left)} left`;
}
