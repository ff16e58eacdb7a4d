// The Engine view: live charts, the memory plan, the replicas and the kernels.

import { CHART_SECONDS, Chart } from "./chart.js";
import { byId, element, setText } from "./dom.js";
import { bytes, count, duration, percent, plural } from "./format.js";
import { STATES } from "./states.js";

const AVERAGED_POLLS = 5;
const CHARTS = [
  { title: "Output throughput", series: { output: "tokens/s" }, format: count, leastTop: 10 },
  { title: "Prompt throughput", series: { input: "tokens/s" }, format: count, leastTop: 10 },
  { title: "Time to first token", series: { ttft: "mean" }, format: duration, leastTop: 0.01 },
  { title: "Inter-token latency", series: { itl: "mean" }, format: duration, leastTop: 0.001 },
  { title: "Requests", series: { running: "running", waiting: "waiting" }, format: count, leastTop: 2 },
  { title: "KV cache use", series: { cache: "of pages held" }, format: percent, leastTop: 0.01 },
  { title: "Prefix cache hit rate", series: { hits: "of prompt tokens" }, format: percent, leastTop: 1 },
  { title: "Draft acceptance", series: { accepted: "of draft tokens" }, format: percent, leastTop: 1 },
];

const now = () => performance.now() / 1000;

/** The charts' values between two statuses. A ratio with nothing to divide by is null. */
function sampleBetween(before, after) {
  const change = (name) => after.totals[name] - before.totals[name];
  const ratio = (amount, of) => (of > 0 ? amount / of : null);
  const seconds = after.uptime - before.uptime;
  return {
    output: ratio(change("generated_tokens"), seconds),
    input: ratio(change("prompt_tokens"), seconds),
    ttft: ratio(change("ttft_seconds"), change("ttft_count")),
    itl: ratio(change("itl_seconds"), change("itl_count")),
    running: after.totals.running,
    waiting: after.totals.waiting,
    cache: after.totals.cache_usage,
    hits: ratio(change("cached_tokens"), change("prompt_tokens")),
    accepted: ratio(change("accepted_tokens"), change("drafted_tokens")),
  };
}

function memoryPlan({ total, available, weights, workspace, cache }, name) {
  const groups = Object.entries(cache).filter(([, size]) => size);
  const used = groups.reduce((sum, [, size]) => sum + size, weights + workspace);
  const parts = [
    ["weights", "Weights", weights],
    ...groups.map(([group, size]) => ["cache", groups.length > 1 ? `Cache, ${group}` : "KV cache", size]),
    ["workspace", "Workspace", workspace],
    ["others", "In other use", total - available],
    ["free", "Free", available - used],
  ].filter(([, , size]) => size > 0);
  const segments = parts.map(([kind, label, size]) => {
    const segment = element(`span.${kind}`, { title: `${label}: ${bytes(size)}` });
    segment.style.flexGrow = size / 1024;
    return segment;
  });
  const legend = parts.map(([kind, label, size]) => element(`li.${kind}`, {}, `${label} `, element("strong", {}, bytes(size))));
  return element(
    "div.plan",
    {},
    element("p.muted", {}, `${name} ${bytes(used)} of ${bytes(total)}`),
    element("div.bar", { ariaHidden: "true" }, segments),
    element("ul.legend", {}, legend),
  );
}

function kernelRow({ op, spec, provider, by_size, rejected, fell_back }) {
  const badge = element("span.badge", {}, fell_back ? `${provider}, a fallback` : provider);
  badge.dataset.tone = fell_back ? "warning" : "none";
  const summary = element("summary", {}, element("code", {}, op), element("span.spec", {}, spec), badge);
  const reasons = [
    ...by_size.map((text) => element("li", {}, text)),
    ...Object.entries(rejected).map(([rival, why]) => element("li", {}, element("strong", {}, `Not ${rival}: `), why)),
  ];
  const list = element("ul", {}, reasons.length ? reasons : element("li", {}, "No kernel is installed for this op."));
  return element("details.kernel", { open: fell_back }, summary, list);
}

function replicaRow({ state, running, waiting, cache_usage, preemptions, restarts }, index) {
  const label = element("span.state", {}, STATES[state].label);
  label.dataset.tone = STATES[state].tone;
  const cells = [`${index}`, label, count(restarts), count(running), count(waiting), percent(cache_usage), count(preemptions)];
  return element("tr", {}, cells.map((cell) => element("td", {}, cell)));
}

/** Why replicas have stopped for good, and then their restarts, latest first. */
function failureLines(replicas) {
  const stops = replicas.flatMap(({ failure }, index) => (failure ? [`Replica ${index}: ${failure}`] : []));
  const restarts = replicas.flatMap((each, index) => each.recent_restarts.map((restart) => ({ ...restart, index })));
  const describe = ({ time, index, cause }) => `${new Date(1000 * time).toLocaleString()} · Replica ${index} restarted: ${cause}.`;
  return [...stops, ...restarts.sort((a, b) => b.time - a.time).map(describe)];
}

export class EngineView {
  #charts = CHARTS.map((each) => new Chart(each));
  #samples = [];
  #recent = []; // the last few statuses of one server, oldest first
  #shown = new Map();

  constructor() {
    byId("charts").append(...this.#charts.map((chart) => chart.element));
  }

  setServer({ version, device, max_model_len, max_num_seqs, memory, kernels }) {
    const limits = `${plural(max_num_seqs, "request")} at once, of up to ${plural(max_model_len, "token")}`;
    setText(byId("engine-facts"), `Core ${version} · ${device} · ${limits}`);
    const isAlone = memory.flat().length === 1;
    const name = (replica, rank) => (isAlone ? "The engine takes" : `Replica ${replica}, rank ${rank} takes`);
    this.#fill("memory", memory, (ranks, i) => ranks.map((plan, rank) => memoryPlan(plan, name(i, rank))));
    this.#fill("kernels", kernels, kernelRow);
  }

  setStatus(status) {
    const sameServer = this.#recent.filter((each) => each.started_at === status.started_at);
    this.#recent = [...sameServer.slice(-AVERAGED_POLLS), status];
    this.#addSample(sampleBetween(this.#recent[0], status));
    setText(byId("engine-model"), status.model);
    this.#fill("replicas", status.replicas, replicaRow);
    this.#fill("restarts", failureLines(status.replicas), (line) => element("li", {}, line));
  }

  /** Record that the server did not answer. */
  addGap() {
    this.#recent = [];
    this.#addSample({});
    this.#fill("replicas", [], replicaRow);
  }

  draw() {
    for (const chart of this.#charts) chart.draw(this.#samples, now());
  }

  #addSample(values) {
    const time = now();
    this.#samples = [...this.#samples.filter((each) => each.time >= time - CHART_SECONDS), { ...values, time }];
  }

  /** Build a list again only if its data has changed, so that open rows and selections last. */
  #fill(id, items, build) {
    const data = JSON.stringify(items);
    if (this.#shown.get(id) !== data) byId(id).replaceChildren(...items.flatMap(build));
    this.#shown.set(id, data);
  }
}
