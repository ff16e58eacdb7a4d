// A small line chart of the recent past, with its latest values above it.

import { element, setText } from "./dom.js";

export const CHART_SECONDS = 120;
const SIZE = 100; // of both sides of the drawing, which is stretched to fit

function svg(tag, attributes) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  return made;
}

/** The smallest of 1, 2 or 5 times a power of ten that is at least this value. */
function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 5, 10].find((step) => power * step >= value);
}

/** Split points into unbroken runs. A value of null is a gap. */
function runsOf(points) {
  const runs = [[]];
  for (const point of points) {
    if (point.value === null) runs.push([]);
    else runs.at(-1).push(point);
  }
  return runs.filter((run) => run.length);
}

export class Chart {
  #series;
  #format;
  #leastTop;
  #samples = [];
  #now = 0;
  #pointedAge = null;
  #top = element("span");
  #when = element("span");
  #plot = svg("svg", { viewBox: `0 0 ${SIZE} ${SIZE}`, preserveAspectRatio: "none", "aria-hidden": true });
  #cursor = svg("path", { class: "cursor" });

  /** `series` maps keys of the samples to the words that follow their values. */
  constructor({ title, series, format, leastTop }) {
    this.#format = format;
    this.#leastTop = leastTop;
    this.#series = Object.entries(series).map(([key, label], index) => {
      const [area, line] = ["area", "line"].map((kind) => svg("path", { class: `${kind} series-${index}` }));
      const value = element("strong");
      this.#plot.append(area, line);
      return { key, area, line, value, legend: element(`span.series-${index}`, {}, value, ` ${label}`) };
    });
    this.#plot.append(this.#cursor);
    this.#plot.onpointermove = ({ clientX }) => {
      const { right, width } = this.#plot.getBoundingClientRect();
      this.#point(((right - clientX) / width) * CHART_SECONDS);
    };
    this.#plot.onpointerleave = () => this.#point(null);
    const onkeydown = (event) => {
      const step = { ArrowLeft: 1, ArrowRight: -1 }[event.key];
      if (!step) return;
      const age = Math.min(this.#pointedAge + step, CHART_SECONDS);
      this.#point(age > 0 ? age : null);
    };
    this.element = element(
      "figure.card.chart",
      { tabIndex: 0, onkeydown, onblur: () => this.#point(null) },
      element("figcaption", {}, title),
      element("p.values", {}, this.#series.map((each) => each.legend)),
      element("p.axis", {}, this.#top),
      this.#plot,
      element("p.axis", {}, element("span", {}, "2 min ago"), this.#when),
    );
  }

  /** Each sample has a `time`, in the seconds of `now`. */
  draw(samples, now) {
    this.#samples = samples;
    this.#now = now;
    const values = this.#series.flatMap(({ key }) => samples.map((sample) => sample[key] ?? 0));
    const top = roundUp(Math.max(this.#leastTop, ...values));
    setText(this.#top, this.#format(top));
    for (const { key, area, line } of this.#series) {
      const runs = runsOf(samples.map((each) => ({ x: this.#x(each), value: each[key] ?? null })));
      // "h0" gives a lone point a length, so that it is drawn as a dot.
      const trace = (run) => `M${run.map(({ x, value }) => `${x},${SIZE * (1 - value / top)}`).join("L")}h0`;
      line.setAttribute("d", runs.map(trace).join(""));
      area.setAttribute("d", runs.map((run) => `${trace(run)}V${SIZE}H${run[0].x}Z`).join(""));
    }
    this.#point(this.#pointedAge);
  }

  #x(sample) {
    return SIZE * (1 - (this.#now - sample.time) / CHART_SECONDS);
  }

  /** Show the values of so many seconds ago or, for null, the latest. */
  #point(age) {
    this.#pointedAge = age;
    const sample = this.#samples.findLast(({ time }) => time <= this.#now - (age ?? 0)) ?? {};
    for (const { key, value } of this.#series) {
      const isMissing = (sample[key] ?? null) === null;
      setText(value, isMissing ? "–" : this.#format(sample[key]));
      value.classList.toggle("missing", isMissing);
    }
    setText(this.#when, age === null ? "now" : `${Math.round(age)} s ago`);
    this.#cursor.setAttribute("d", age === null ? "" : `M${this.#x({ time: this.#now - age })},0V${SIZE}`);
  }
}
