// The Chat view: the conversation, and the box in which the next message is written.

import { Answer } from "./answer.js";
import { Attachments } from "./attachments.js";
import { button, byId, element, setText, showText } from "./dom.js";
import { EndFollower } from "./end-follower.js";
import { bytes, plural } from "./format.js";
import { SettingError, Settings } from "./settings.js";

function userMessage(text, imageUrls) {
  if (!imageUrls.length) return { role: "user", content: text };
  const images = imageUrls.map((url) => ({ type: "image_url", image_url: { url } }));
  return { role: "user", content: text ? [...images, { type: "text", text }] : images };
}

/** The messages of these turns and then `inputs`, without turns that got no answer. */
function history(turns, inputs) {
  const answered = turns.filter((turn) => !turn.answer.isEmpty);
  const messages = answered.flatMap((turn, index) => {
    const next = answered[index + 1]?.inputs ?? inputs;
    return [...turn.inputs, turn.answer.message({ withCalls: next[0].role === "tool" })];
  });
  return [...messages, ...inputs];
}

export class ChatView {
  /** Each has `inputs`, a user's message or tools' results, and the `answer` and `element`. */
  #turns = [];
  #settings = new Settings();
  #attachments = new Attachments((problem) => showText(byId("composer-error"), problem));
  #prompt = byId("prompt");
  #transcript = byId("transcript");
  #follower = new EndFollower(this.#transcript);
  #server = null;
  #restarts = 0;

  constructor() {
    byId("composer").onsubmit = (event) => {
      event.preventDefault();
      if (this.#openAnswer) this.#openAnswer.stop();
      else this.#send();
    };
    this.#prompt.onkeydown = (event) => {
      const hasShiftKey = !matchMedia("(pointer: coarse)").matches; // a phone's keyboard has none
      if (event.key !== "Enter" || event.shiftKey || event.isComposing || !hasShiftKey) return;
      event.preventDefault();
      if (!this.#openAnswer) this.#send();
    };
    this.#prompt.oninput = () => this.#fitPrompt();
    byId("new-chat").onclick = () => {
      this.#keepTurns(0);
      this.#prompt.focus();
    };
    addEventListener("keydown", (event) => {
      const isForOthers = event.isComposing || byId("chat").hidden || byId("copy-dialog").open;
      if (event.key === "Escape" && !isForOthers) this.#openAnswer?.stop();
    });
  }

  setServer(server) {
    this.#server = server;
    this.#attachments.setServer(server);
    byId("effort").hidden = !server.reasons;
    const context = plural(server.max_model_len, "token");
    setText(byId("welcome-details"), `A conversation can have ${context}. It is kept only in this tab.`);
  }

  setStatus({ model, adapters, totals }) {
    const select = byId("model");
    const names = [model, ...adapters];
    if (JSON.stringify(names) !== JSON.stringify([...select.options].map((each) => each.value))) {
      const chosen = select.value;
      // A phone has room for the model's own name, but not for its owner or folder too.
      const label = (name) => (name === model ? name.split("/").findLast(Boolean) : `${name} (adapter)`);
      select.replaceChildren(...names.map((name) => new Option(label(name), name)));
      if (names.includes(chosen)) select.value = chosen;
    }
    if (totals.restarts > this.#restarts) this.#openAnswer?.noteRestart();
    this.#restarts = totals.restarts;
  }

  get #openAnswer() {
    const answer = this.#turns.at(-1)?.answer;
    return answer?.isOpen ? answer : null;
  }

  #send() {
    const [text, urls] = [this.#prompt.value, this.#attachments.urls];
    if (!text.trim() && !urls.length) return;
    const edit = button("button.quiet.if-last", "Edit", () => {
      this.#keepTurns(this.#turns.length - 1);
      this.#compose(text, urls);
    });
    const images = urls.map((src) => element("img", { src, alt: "An attached image" }));
    const question = element("div.question", {}, edit, element("div.bubble", {}, images, text));
    if (this.#ask([userMessage(text, urls)], question)) this.#compose("", []);
  }

  #compose(text, urls) {
    this.#prompt.value = text;
    this.#attachments.urls = urls;
    this.#fitPrompt();
    this.#prompt.focus();
  }

  /** Start a turn after the first `kept` ones. Returns false if the request cannot be sent. */
  #ask(inputs, question = null, kept = this.#turns.length) {
    const body = this.#request(history(this.#turns.slice(0, kept), inputs));
    if (!body) return false;
    this.#keepTurns(kept);
    const answer = new Answer(body, {
      onDrawn: () => this.#follower.keepUp(),
      onRetry: () => this.#ask(inputs, question, kept),
      onResults: (results) => this.#ask(results),
    });
    const turn = { inputs, answer, element: element("article.turn", {}, question, answer.element) };
    this.#turns.push(turn);
    byId("turns").append(turn.element);
    if (!this.#transcript.clientHeight) this.#settings.show(false); // on a phone they hide it
    this.#follower.follow();
    this.#prompt.focus();
    answer.run().then(() => this.#showButton());
    this.#showButton();
    return true;
  }

  #request(messages) {
    const error = byId("composer-error");
    showText(error, "");
    try {
      const body = this.#settings.request(this.#server, byId("model").value, messages);
      const [size, limit] = [new Blob([JSON.stringify(body)]).size, this.#server.max_body_bytes];
      if (size <= limit) return body;
      showText(error, `The conversation is ${bytes(size)}, and --max-body-bytes is ${bytes(limit)}. Send less, or start a new chat.`);
    } catch (problem) {
      if (!(problem instanceof SettingError)) throw problem;
      showText(error, problem.message);
      this.#settings.show(true, problem.field);
    }
    return null;
  }

  #keepTurns(number) {
    for (const turn of this.#turns.splice(number)) {
      turn.answer.stop();
      turn.element.remove();
    }
  }

  #showButton() {
    setText(byId("send"), this.#openAnswer ? "Stop" : "Send");
  }

  #fitPrompt() {
    this.#prompt.style.height = "auto";
    this.#prompt.style.height = `${this.#prompt.scrollHeight}px`;
  }
}
