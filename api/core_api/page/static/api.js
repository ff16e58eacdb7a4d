// Requests to the server, with the API key.

import { stored } from "./storage.js";

const CHAT_PATH = "v1/chat/completions";
const PATIENCE_MS = 10_000;

/** An answer of the server that is an error. Any other exception means a lost connection. */
export class ApiError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** The API key. It is sent only in a header. */
export const key = stored("key");

async function request(path, options) {
  const headers = { ...options.headers };
  if (key.get()) headers.Authorization = `Bearer ${key.get()}`;
  const response = await fetch(path, { ...options, headers, cache: "no-store" });
  if (response.ok) return response;
  const body = await response.json().catch(() => null); // a proxy's error may not be JSON
  const message = body?.error?.message ?? `The server answered with status ${response.status}.`;
  throw new ApiError(response.status, message);
}

export async function get(path) {
  return (await request(path, { signal: AbortSignal.timeout(PATIENCE_MS) })).json();
}

/** Yield the chunks of a streamed chat completion. It throws unless the stream ends properly. */
export async function* streamChat(body, signal) {
  const headers = { "Content-Type": "application/json" };
  const options = { method: "POST", headers, body: JSON.stringify(body), signal };
  const response = await request(CHAT_PATH, options);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  while (true) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The stream ended early.");
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new ApiError(response.status, chunk.error.message);
      yield chunk;
    }
  }
}

/**
 * The same request as a shell command, with a variable in place of the key.
 * The body is a here-document, which needs no quoting and may be longer than an argument.
 */
export function asCurl(body) {
  const url = new URL(CHAT_PATH, location.href).href.replaceAll("'", "%27");
  const lines = [`curl --no-buffer --globoff '${url}'`, "-H 'Content-Type: application/json'"];
  if (key.get()) lines.push('-H "Authorization: Bearer $CORE_API_KEY"');
  lines.push(`--data-binary @- <<'JSON'\n${JSON.stringify(body, null, 2)}\nJSON\n`);
  return lines.join(" \\\n  ");
}
