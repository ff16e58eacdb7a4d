// The chat's settings form, and the request that it makes of a conversation.

import { byId } from "./dom.js";
import { stored } from "./storage.js";

const ALTERNATIVES = 5;
const saved = stored("settings");

/** A setting that cannot be sent, with the field that holds it. */
export class SettingError extends Error {
  constructor(field, problem) {
    super(`${field.labels[0].firstChild.textContent.trim()}: ${problem}`);
    this.field = field;
  }
}

const isObject = (value) => value?.constructor === Object;

function parseJson(field) {
  try {
    return JSON.parse(field.value.trim());
  } catch (error) {
    throw new SettingError(field, error.message);
  }
}

/** Takes a list or one tool, each in OpenAI's form or as just its function. */
function parseTools(field) {
  const tools = [parseJson(field)].flat();
  if (!tools.every(isObject)) throw new SettingError(field, "Give a list of objects.");
  return tools.map((tool) => {
    const { type = "function", ...definition } = tool;
    return type in tool ? tool : { type, [type]: definition };
  });
}

function parseExtra(field) {
  const extra = parseJson(field);
  if (!isObject(extra)) throw new SettingError(field, "Give an object.");
  if ((extra.n ?? 1) !== 1) throw new SettingError(field, "The page shows one choice. Remove n.");
  return extra;
}

export class Settings {
  #form = byId("settings");
  #toggle = byId("toggle-settings");

  constructor() {
    for (const [name, value] of Object.entries(JSON.parse(saved.get()) ?? {})) {
      const field = this.#form.elements[name];
      if (field) field[field.type === "checkbox" ? "checked" : "value"] = value;
    }
    this.#form.oninput = () => this.#save();
    this.#form.onsubmit = (event) => event.preventDefault();
    this.#toggle.onclick = () => this.show(this.#form.hidden);
    byId("reset-settings").onclick = () => {
      this.#form.reset();
      this.#save();
    };
    this.#form.onkeydown = (event) => {
      if (event.key !== "Escape") return;
      event.stopPropagation(); // or it would also stop an answer
      this.show(false);
      this.#toggle.focus();
    };
  }

  show(open, field = this.#form.elements.system) {
    this.#form.hidden = !open;
    this.#toggle.ariaExpanded = String(open);
    if (open) field.focus();
  }

  /** The body of a chat completion. An empty field is left out, so the model's default applies. */
  request(server, model, messages) {
    const { system, reasoning_effort, alternatives, tools, extra } = this.#form.elements;
    const first = system.value.trim() ? [{ role: "system", content: system.value }] : [];
    const body = { model, messages: [...first, ...messages] };
    for (const field of this.#form.querySelectorAll("[type=number]")) {
      if (!field.validity.valid) throw new SettingError(field, field.validationMessage);
      if (field.value) body[field.name] = field.valueAsNumber;
    }
    if (server.reasons && reasoning_effort.value) body.reasoning_effort = reasoning_effort.value;
    if (alternatives.checked) {
      const limit = server.max_logprobs < 0 ? Infinity : server.max_logprobs;
      Object.assign(body, { logprobs: true, top_logprobs: Math.min(ALTERNATIVES, limit) });
    }
    if (tools.value.trim()) body.tools = parseTools(tools);
    if (extra.value.trim()) Object.assign(body, parseExtra(extra));
    // With usage in every chunk, an answer that is stopped has its figures too.
    const stream_options = { include_usage: true, continuous_usage_stats: true };
    return { ...body, stream: true, stream_options };
  }

  #save() {
    saved.set(JSON.stringify(Object.fromEntries(new FormData(this.#form))));
  }
}
