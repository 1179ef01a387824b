// The gateway's routes. Every path is relative, so that the page works under a proxy's prefix.
const PATIENCE_MS = 15000;
let reads = new AbortController();

async function request(method, path, query, signal) {
  const headers = sessionStorage.token ? { Authorization: `Bearer ${encodeURIComponent(sessionStorage.token)}` } : {};
  const url = `dashboard/${path}?${new URLSearchParams(query)}`;
  let response, body;
  try {
    response = await fetch(url, { method, headers, signal, cache: "no-store" });
    body = await response.json();
  } catch {
    throw new Error(`the gateway does not answer${response?.ok === false ? ` (HTTP ${response.status})` : ""}`);
  }
  if (!response.ok) throw Object.assign(new Error(body.error?.message ?? response.statusText), { status: response.status });
  return body;
}

export const read = (path, query = {}) =>
  request("GET", path, query, AbortSignal.any([reads.signal, AbortSignal.timeout(PATIENCE_MS)]));

// It has no time limit, since a retry of very many rows takes a while.
export const act = (method, path, query = {}) => request(method, path, query);

// So that a late answer for one view is never shown in the next.
export function dropReads() {
  reads.abort();
  reads = new AbortController();
}
