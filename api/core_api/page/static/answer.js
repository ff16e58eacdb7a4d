// One answer: it streams a request, and shows its reasoning, text, tool calls and figures.

import { ApiError, asCurl, streamChat } from "./api.js";
import { button, copyButton, element, patch, setText, showText } from "./dom.js";
import { count, duration, plural } from "./format.js";
import { MarkdownView } from "./markdown.js";
import { TokenView } from "./tokens.js";
import { ToolCalls } from "./tool-calls.js";

const LEAST_REST_MS = 30;
const REST_PER_DRAWING = 3; // so that drawing a long answer takes about a quarter of the time

const now = () => performance.now() / 1000;

export class Answer {
  isOpen = true;
  #body;
  #onDrawn;
  #aborter = new AbortController();
  #drawTimer = 0;
  #restMs = 0; // between one drawing and the next

  #content = "";
  #reasoning = "";
  #usage = null;
  #notes = new Set();
  #sentAt = 0;
  #first = null; // the time of the first chunk, and how many tokens it had
  #lastAt = 0;

  #reasoningLabel = element("summary");
  #reasoningText = element("div");
  #reasoningBox = element("details.reasoning", { hidden: true }, this.#reasoningLabel, this.#reasoningText);
  #markdown = new MarkdownView();
  #tokens = new TokenView();
  #calls;
  #note = element("p.note", { hidden: true });
  #error = element("p.error", { hidden: true });
  #figures = element("span.figures");

  /** `onDrawn` is called after each change to the element. `onResults` gets the tools' messages. */
  constructor(body, { onDrawn, onRetry, onResults }) {
    this.#body = body;
    this.#onDrawn = onDrawn;
    this.#calls = new ToolCalls(onResults);
    const actions = element(
      "span.actions",
      {},
      this.#tokenSwitch(),
      copyButton("button.quiet.copy", "Copy", () => this.#content),
      copyButton("button.quiet.curl", "Copy as curl", () => asCurl(body)),
      button("button.quiet.if-last.retry", "Retry", onRetry),
    );
    this.element = element(
      "div.answer",
      {},
      [this.#reasoningBox, this.#markdown.element, this.#tokens.element, this.#calls.element],
      [this.#note, this.#error, element("footer", {}, this.#figures, actions)],
    );
  }

  get isEmpty() {
    return !this.#content && !this.#calls.areComplete;
  }

  /** The answer as a message of later requests. Calls belong there only if results follow. */
  message({ withCalls }) {
    return {
      role: "assistant",
      content: this.#content,
      ...(this.#reasoning && { reasoning_content: this.#reasoning }),
      ...(withCalls && { tool_calls: this.#calls.asSent() }),
    };
  }

  async run() {
    this.#sentAt = now();
    this.#draw();
    try {
      for await (const chunk of streamChat(this.#body, this.#aborter.signal)) {
        this.#add(chunk);
        this.#drawSoon();
      }
      if (this.isEmpty && !this.#notes.size) this.#notes.add("The answer is empty.");
    } catch (error) {
      if (this.#aborter.signal.aborted) this.#notes.add("Stopped.");
      else showText(this.#error, error instanceof ApiError ? error.message : "The connection to the server was lost.");
    }
    this.isOpen = false;
    this.#draw();
  }

  /** Closing the connection is what makes the server abort the request. */
  stop() {
    this.#aborter.abort();
  }

  noteRestart() {
    this.#notes.add("An engine restarted during this answer.");
    this.#drawSoon();
  }

  #add({ choices: [choice], usage }) {
    this.#usage = usage;
    if (!choice) return;
    this.#lastAt = now();
    this.#first ??= { at: this.#lastAt, tokens: usage.completion_tokens };
    this.#content += choice.delta.content ?? "";
    this.#reasoning += choice.delta.reasoning ?? "";
    this.#calls.add(choice.delta.tool_calls ?? []);
    this.#tokens.add(choice.logprobs?.content ?? []);
    if (choice.finish_reason === "tool_calls") this.#calls.areComplete = true;
    if (choice.finish_reason === "length") {
      this.#notes.add("Cut short by Max tokens, or by the end of the context.");
    }
  }

  /** Chunks can come faster than the screen changes, so several are drawn at once. */
  #drawSoon() {
    this.#drawTimer ||= setTimeout(() => this.#draw(), this.#restMs);
  }

  #draw() {
    const began = performance.now();
    clearTimeout(this.#drawTimer);
    this.#drawTimer = 0;
    this.#drawReasoning();
    this.#markdown.show(this.#content);
    this.#tokens.draw();
    this.#calls.draw();
    showText(this.#note, [...this.#notes].join(" "));
    this.#drawFigures();
    this.element.ariaBusy = String(this.isOpen);
    this.#onDrawn();
    this.#restMs = Math.max(LEAST_REST_MS, REST_PER_DRAWING * (performance.now() - began));
  }

  #drawReasoning() {
    const isThinking = this.isOpen && !this.#content && !this.#calls.length;
    const tokens = this.#usage?.completion_tokens_details.reasoning_tokens ?? 0;
    this.#reasoningBox.hidden = !this.#reasoning.trim();
    setText(this.#reasoningLabel, `${isThinking ? "Thinking…" : "Reasoning"} · ${plural(tokens, "token")}`);
    setText(this.#reasoningText, this.#reasoning.trim());
  }

  #drawFigures() {
    const parts = this.#describeFigures().flatMap((text, index) => [index && " · ", element("span", {}, text)]);
    patch(this.#figures, element("span.figures", {}, parts));
  }

  #describeFigures() {
    if (!this.#first) return this.isOpen ? ["Waiting for the first token…"] : [];
    const { completion_tokens, prompt_tokens, prompt_tokens_details } = this.#usage;
    const { accepted_prediction_tokens: accepted, rejected_prediction_tokens: rejected } =
      this.#usage.completion_tokens_details;
    const speed = (completion_tokens - this.#first.tokens) / (this.#lastAt - this.#first.at);
    const figures = [
      `${duration(this.#first.at - this.#sentAt)} to first token`,
      speed > 0 && speed < Infinity && `${count(speed)} tokens/s`,
      plural(completion_tokens, "token"),
      `${count(prompt_tokens_details.cached_tokens)} of ${plural(prompt_tokens, "prompt token")} cached`,
      accepted + rejected > 0 && `${count(accepted)} of ${plural(accepted + rejected, "draft")} accepted`,
    ];
    return figures.filter(Boolean);
  }

  /** A button that switches between the Markdown and the tokens, if the request asks for those. */
  #tokenSwitch() {
    if (!this.#body.logprobs) return null;
    const show = (tokens) => {
      this.#tokens.element.hidden = !tokens;
      this.#markdown.element.hidden = tokens;
      made.ariaPressed = String(tokens);
    };
    const made = button("button.quiet", "Tokens", () => show(this.#tokens.element.hidden));
    show(true);
    return made;
  }
}
