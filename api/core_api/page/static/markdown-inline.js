// Renders the Markdown within a block: code, emphasis, links and TeX.

import { element } from "./dom.js";

const MAX_OPEN_MARKS = 32; // which bounds how deeply emphasis can nest
const SAFE_URL = /^(https?:\/\/|mailto:)/i;
// Every repetition that can fail late is bounded, so that no text takes quadratic time.
const SYNTAX = new RegExp(
  [
    /(?<math>\\\(.{1,500}?\\\)|\\\[[^]{1,2000}?\\\]|\$\$[^$]{1,2000}\$\$)/,
    /(?<dollars>\$(?:[^\s$`][^$`\n]{0,500}(?<=\S)| [^$`\n]{1,500} )\$(?!\d))/, // $x$ or $ x $, but not $5 to $9
    /(?<lineBreak><br ?\/?>)/,
    /\\(?<escaped>[!-/:-@[-`{-~])/,
    /(?<ticks>`+)/,
    /(?<marks>\*+|_+|~+)/,
    /!?\[(?<label>[^[\]]{0,500})\]\((?<target>(?:[^\s()]|\([^\s()]{0,200}\)){1,2000})(?: +"[^"]{0,200}")?\)/,
    /<(?<bracketed>https?:\/\/[^\s<>]+)>/,
    /(?<bare>\bhttps?:\/\/(?:[^\s<>()`"\u3000-\u303f\uff00-\uff65]|\([^\s<>()]{0,200}\))+(?<![.,:;!?'*_~\]]))/, // ends at CJK punctuation too
  ]
    .map((each) => each.source)
    .join("|"),
  "g",
);

const link = (href, label) => element("a", { href, target: "_blank", rel: "noopener noreferrer" }, label);

const isSpace = (character) => /\s/.test(character);
const isWord = (character) => !/[\s\p{P}\p{S}]/u.test(character);
const isCjk = (character) => /[\p{sc=Han}\p{sc=Hiragana}\p{sc=Katakana}\p{sc=Hangul}]/u.test(character);

/**
 * Whether a run of marks can open or close emphasis, by CommonMark's rules on its neighbours.
 * Those expect a space beside punctuation, which CJK text lacks, so it is exempt.
 */
function flanks(mark, before = " ", after = " ") {
  const opens = !isSpace(after) && (isWord(after) || !isWord(before) || isCjk(before));
  const closes = !isSpace(before) && (isWord(before) || !isWord(after) || isCjk(after));
  if (mark !== "_") return { opens, closes };
  return { opens: opens && !isWord(before), closes: closes && !isWord(after) }; // as in snake_case
}

/** Collects nodes, and wraps those between two matching runs of marks in an element. */
class Nodes {
  list = [];
  #open = []; // the runs that may yet be closed, each with its index in `list`

  addMarks(run, before, after) {
    const mark = run[0];
    const isEmphasis = mark === "~" ? run.length === 2 : run.length <= 3;
    const { opens, closes } = isEmphasis ? flanks(mark, before, after) : {};
    let index;
    while (closes && run && (index = this.#open.findLastIndex((each) => each.mark === mark)) >= 0) {
      const { at } = this.#open[index];
      const used = Math.min(run.length, this.list[at].length, 2);
      const tag = mark === "~" ? "del" : used === 2 ? "strong" : "em";
      const inside = this.list.splice(at + 1);
      this.list.push(element(tag, {}, inside));
      this.list[at] = this.list[at].slice(used);
      this.#open.length = this.list[at] ? index + 1 : index;
      run = run.slice(used);
    }
    if (opens && run && this.#open.length < MAX_OPEN_MARKS) this.#open.push({ mark, at: this.list.length });
    this.list.push(run);
  }
}

/** The code span that these backticks open, and the index after it. Unclosed, they are text. */
function readCode(text, ticks, start) {
  const closing = new RegExp(`(?<!\`)${ticks}(?!\`)`, "g");
  closing.lastIndex = start;
  const end = closing.exec(text)?.index;
  if (end === undefined) return [ticks, start];
  const code = text.slice(start, end).replaceAll("\n", " ").replace(/^ (.+) $/, "$1");
  return [element("code", {}, code), end + ticks.length];
}

/** Return a list of nodes and strings. An image becomes a link, so that nothing is fetched. */
export function renderInline(text, { isInLink = false, isInCell = false } = {}) {
  const nodes = new Nodes();
  let done = 0;
  while (true) {
    SYNTAX.lastIndex = done;
    const match = SYNTAX.exec(text);
    nodes.list.push(text.slice(done, match?.index));
    if (!match) return nodes.list;
    const { math, dollars, lineBreak, escaped, ticks, marks, label, target, bracketed, bare } = match.groups;
    done = match.index + match[0].length;
    if (marks) {
      nodes.addMarks(marks, text[match.index - 1], text[done]);
    } else if (ticks) {
      const [node, end] = readCode(text, ticks, done);
      nodes.list.push(node);
      done = end;
    } else if (target) {
      const isLink = SAFE_URL.test(target) && !isInLink;
      nodes.list.push(isLink ? link(target, renderInline(label || target, { isInLink: true })) : match[0]);
    } else if (bracketed ?? bare) {
      nodes.list.push(isInLink ? match[0] : link(bracketed ?? bare, bracketed ?? bare));
    } else if (lineBreak) {
      nodes.list.push(isInCell ? element("br") : lineBreak); // a cell has no other way to start a line
    } else if (math ?? dollars) {
      nodes.list.push(element("span.math", {}, match[0]));
    } else {
      nodes.list.push(escaped);
    }
  }
}
