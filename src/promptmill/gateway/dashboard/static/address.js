// What the page shows is in the fragment of its address, so it can be shared, and it survives a reload.

export const address = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

export const linkTo = (fields) => `#${new URLSearchParams(Object.entries(fields).filter(([, value]) => value))}`;

// Unlike a link, this never scrolls the page.
export function change(fields, { replace = false } = {}) {
  history[replace ? "replaceState" : "pushState"](null, "", linkTo({ ...address(), ...fields }));
  dispatchEvent(new Event("hashchange"));
}

// Anyone may have typed the address, so a value that makes no sense counts as absent.
export const position = (text) => (/^\d{1,9}$/.test(text) ? Number(text) : 0);

export function choose(select, value) {
  const options = [...select.options].map((option) => option.value);
  const chosen = options.includes(value) ? value : options[0];
  if (select.value !== chosen) select.value = chosen;
  return chosen;
}
