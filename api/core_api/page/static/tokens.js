// An answer as its tokens. Pointing at one, or moving to it with the arrow keys, shows its alternatives.

import { byId, element } from "./dom.js";
import { percent } from "./format.js";

const MARGIN_PIXELS = 8;

/** A token's text in quotes, or its bytes if it is only part of a character. */
function spell(bytes) {
  try {
    return JSON.stringify(new TextDecoder("utf-8", { fatal: true }).decode(Uint8Array.from(bytes)));
  } catch {
    return bytes.map((byte) => `\\x${byte.toString(16).padStart(2, "0")}`).join("");
  }
}

function alternativeRow({ token, bytes, logprob }, isChosen) {
  const probability = Math.exp(logprob);
  const label = bytes.length ? spell(bytes) : token;
  const share = probability < 0.001 ? "<0.1%" : percent(probability);
  const row = element(isChosen ? "div.chosen" : "div", {}, element("code", {}, label), share);
  row.style.setProperty("--share", `${100 * probability}%`);
  return row;
}

function showAlternatives(span, token) {
  const isChosen = (each) => each.logprob === token.logprob && each.token === token.token;
  const listed = token.top_logprobs.some(isChosen) ? token.top_logprobs : [...token.top_logprobs, token];
  const tooltip = byId("alternatives");
  tooltip.replaceChildren(...listed.map((each) => alternativeRow(each, isChosen(each))));
  tooltip.hidden = false;
  const { left, top, bottom } = span.getBoundingClientRect();
  const { offsetWidth: width, offsetHeight: height } = tooltip;
  const fitsBelow = bottom + height + 2 * MARGIN_PIXELS < innerHeight;
  tooltip.style.left = `${Math.max(Math.min(left, innerWidth - width - MARGIN_PIXELS), 0)}px`;
  tooltip.style.top = `${fitsBelow ? bottom + MARGIN_PIXELS : top - height - MARGIN_PIXELS}px`;
}

export class TokenView {
  element = element("div.tokens", { hidden: true, role: "group", ariaLabel: "Tokens. The arrow keys move among them." });
  #undrawn = [];
  #tokens = new WeakMap(); // each span's entry of `logprobs.content`
  #decoder = new TextDecoder();

  constructor() {
    const show = ({ target }) => this.#tokens.has(target) && showAlternatives(target, this.#tokens.get(target));
    const hide = () => (byId("alternatives").hidden = true);
    this.element.addEventListener("mouseover", show);
    this.element.addEventListener("focusin", show);
    this.element.addEventListener("mouseout", hide);
    this.element.addEventListener("focusout", hide);
    this.element.onkeydown = (event) => {
      const { previousSibling, nextSibling } = event.target;
      const { firstChild, lastChild } = this.element;
      const next = { ArrowLeft: previousSibling, ArrowRight: nextSibling, Home: firstChild, End: lastChild }[event.key];
      if (event.key === "Escape") hide();
      if (!next) return;
      event.preventDefault();
      next.focus();
    };
    // Only the token that last had the focus is a stop for the Tab key.
    this.element.addEventListener("focusin", ({ target }) => {
      this.element.querySelector("[tabindex='0']").tabIndex = -1;
      target.tabIndex = 0;
    });
  }

  add(tokens) {
    this.#undrawn.push(...tokens);
  }

  draw() {
    for (const token of this.#undrawn.splice(0)) {
      // A character that spans several tokens is shown in the last of them.
      const text = this.#decoder.decode(Uint8Array.from(token.bytes), { stream: true });
      const span = element("span", { tabIndex: this.element.firstChild ? -1 : 0 }, text);
      span.setAttribute("aria-describedby", "alternatives");
      span.style.setProperty("--doubt", 1 - Math.exp(token.logprob));
      this.#tokens.set(span, token);
      this.element.append(span);
    }
  }
}
