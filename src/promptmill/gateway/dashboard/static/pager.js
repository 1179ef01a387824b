// The Previous and Next buttons above and below a card's list.
import { change } from "./address.js";
import { enable, onPress } from "./dom.js";

// `previous` and `next` are the values that the address's `field` has on those pages, or null.
export function showPagers(card, field, previous, next) {
  card.querySelectorAll(".pager").forEach((pager, isBelow) => {
    pager.hidden = previous === null && next === null;
    [previous, next].forEach((value, position) => {
      enable(pager.children[position], value !== null);
      onPress(pager.children[position], () => {
        change({ [field]: value });
        if (isBelow) goTo(card);
      });
    });
  });
}

export function goTo(card) {
  card.focus({ preventScroll: true });
  card.scrollIntoView();
}
