// An answer's tool calls, with a form for their results. The page never runs a tool.

import { element, setText } from "./dom.js";

export class ToolCalls {
  /** Whether the answer ended with whole calls, so that results can follow. */
  areComplete = false;
  #calls = [];
  #cards = element("div");
  #submit = element("button.if-last", { hidden: true }, "Send results");
  element = element("form.calls", { hidden: true }, this.#cards, this.#submit);

  constructor(onResults) {
    this.element.onsubmit = (event) => {
      event.preventDefault();
      onResults(this.#calls.map(({ id, result }) => ({ role: "tool", tool_call_id: id, content: result.value })));
    };
  }

  get length() {
    return this.#calls.length;
  }

  /** Take a chunk's `tool_calls`. A call's first part has its id and name. */
  add(parts) {
    for (const { index, id, type, ...part } of parts) {
      const { name, arguments: json, input } = part.function ?? part.custom;
      this.#calls[index] ??= { id, type, name, text: "", code: element("pre"), result: null };
      this.#calls[index].text += json ?? input;
    }
  }

  asSent() {
    return this.#calls.map(({ id, type, name, text }) => {
      const field = type === "custom" ? "input" : "arguments";
      return { id, type, [type]: { name, [field]: text } };
    });
  }

  draw() {
    for (const call of this.#calls) {
      if (!call.result) this.#addCard(call);
      setText(call.code, call.text);
      call.result.parentElement.hidden = !this.areComplete;
    }
    this.element.hidden = !this.length;
    this.#submit.hidden = !this.areComplete;
  }

  #addCard(call) {
    call.result = element("textarea.mono", { rows: 2, spellcheck: false, placeholder: "What the tool returned" });
    const title = element("p", {}, element("span.muted", {}, "Tool call "), element("code", {}, call.name));
    this.#cards.append(element("div.call", {}, title, call.code, element("label", {}, "Result", call.result)));
  }
}
