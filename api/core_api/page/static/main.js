// The page's entry point. It polls the server, says what state it is in, and shows one view.

import { ApiError, get, key } from "./api.js";
import { ChatView } from "./chat.js";
import { byId, setText, showText } from "./dom.js";
import { EngineView } from "./engine.js";
import { STATES } from "./states.js";

const POLL_MS = 1000;

const chat = new ChatView();
const engine = new EngineView();
let server = null; // the answer of ui/server
let serverVersion = ""; // the start and the restarts that `server` is from
let locked = false;
let timer = 0;

/** Why this server has no chat, or nothing if it has one. */
function whyNoChat({ task, has_chat_template }) {
  if (task === "embed") return "This model embeds text, so there is no chat. Use /v1/embeddings.";
  if (task === "classify") {
    return "This model classifies or scores, so there is no chat. Use /classify, /score or /v1/rerank.";
  }
  if (has_chat_template) return "";
  return "This model has no chat template, so there is no chat. Use /v1/completions, or start with --chat-template.";
}

function showView() {
  const hasChat = !server || !whyNoChat(server);
  const wanted = hasChat && location.hash !== "#engine" ? "chat" : "engine";
  const shown = locked ? "key" : server && wanted;
  byId("chat-tab").hidden = !hasChat;
  byId("forget-key").hidden = locked || !key.get();
  for (const name of ["chat", "engine"]) {
    byId(`${name}-tab`).ariaCurrent = name === shown ? "page" : null;
  }
  for (const [name, focus] of [["key", "key-input"], ["chat", "prompt"], ["engine", "engine"]]) {
    const opens = name === shown && byId(name).hidden;
    byId(name).hidden = name !== shown;
    if (opens) byId(focus).focus();
  }
  if (shown === "engine") engine.draw();
}

function showState(name) {
  const { label, tone, notice = "" } = STATES[name];
  setText(byId("state"), label);
  showText(byId("notice"), notice);
  byId("state").dataset.tone = byId("notice").dataset.tone = tone;
}

async function poll() {
  const status = await get("ui/status");
  const version = JSON.stringify([status.started_at, status.replicas.map((r) => [r.restarts, r.state])]);
  if (version !== serverVersion) {
    server = await get("ui/server");
    serverVersion = version;
    showText(byId("no-chat"), whyNoChat(server));
    chat.setServer(server);
    engine.setServer(server);
  }
  return status;
}

async function refresh() {
  clearTimeout(timer);
  const status = await poll().catch((error) => error);
  if (status instanceof ApiError && status.status === 401) {
    askForKey(key.get() ? "The server does not accept that key." : "");
    return;
  }
  clearTimeout(timer); // another refresh may have run meanwhile
  timer = setTimeout(refresh, POLL_MS);
  if (status instanceof Error) {
    showState("gone");
    engine.addGap();
  } else {
    locked = false;
    showState(status.state);
    document.title = `${status.model} · Core`;
    chat.setStatus(status);
    engine.setStatus(status);
  }
  showView();
}

function askForKey(problem) {
  key.forget();
  locked = true;
  showText(byId("key-error"), problem);
  showState("locked");
  showView();
}

byId("key-form").onsubmit = (event) => {
  event.preventDefault();
  const given = byId("key-input").value.trim();
  byId("key-input").value = "";
  if (/^[ -~]+$/.test(given)) {
    key.set(given);
    refresh();
  } else {
    askForKey("A key has only printable ASCII characters. Check what you pasted.");
  }
};
byId("forget-key").onclick = () => {
  key.forget();
  location.reload(); // which also drops all that the key gave access to
};
addEventListener("hashchange", showView);
refresh();
