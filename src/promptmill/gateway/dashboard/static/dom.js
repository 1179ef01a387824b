// Whatever comes from the pool is set as textContent, never as markup.

export const byId = (id) => document.getElementById(id);
export const part = (node, name) => node.querySelector(`[data-${name}]`);

// Text that has not changed is left alone, so that it can be selected and copied.
export function say(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

export function badge(node, state) {
  say(node, state.replace("_", " "));
  node.className = `badge ${state}`;
}

export function fill(bar, share) {
  bar.style.width = `${100 * (share || 0)}%`;
}

// A button that is disabled or hidden would lose the focus.
export function enable(button, isEnabled) {
  button.ariaDisabled = String(!isEnabled);
}

export function onPress(button, action) {
  button.onclick = (event) => button.ariaDisabled === "true" || action(event);
}

// Each item keeps its node from one poll to the next. A node that is moved loses the focus, so the others move around it.
export function showList(list, template, items, keyOf, show) {
  const old = [...list.children], known = new Map(old.map((node) => [node.dataset.key, node]));
  const focused = old.find((node) => node.contains(document.activeElement));
  const nodes = items.map((item) => {
    const node = known.get(String(keyOf(item))) ?? byId(template).content.firstElementChild.cloneNode(true);
    node.dataset.key = keyOf(item);
    show(node, item);
    return node;
  });
  const wanted = new Set(nodes);
  for (const node of old) if (!wanted.has(node)) node.remove();
  nodes.forEach((node, position) => {
    if (node === focused) while (list.children[position] !== node) list.append(list.children[position]);
    else if (list.children[position] !== node) list.insertBefore(node, list.children[position] ?? null);
  });
  if (focused && !focused.contains(document.activeElement)) {
    const nearest = wanted.has(focused) ? focused : (nodes[old.indexOf(focused)] ?? nodes.at(-1));
    (nearest?.querySelector("a") ?? list.closest("[tabindex]")).focus({ preventScroll: true });
  }
}
