// Renders the blocks of Markdown as elements. It builds nodes, and never a string of HTML, so any
// HTML in the source is shown as text. The source may be unfinished, as it is during a stream.

import { copyButton, element, patch } from "./dom.js";
import { highlight } from "./highlight.js";
import { renderInline } from "./markdown-inline.js";

const MAX_DEPTH = 16; // of lists and quotes. Anything deeper is shown as it was written.
const FENCE = /^( {0,3})(`{3,}(?=[^`]*$)|~{3,})\s*(\S*)/;
const MATH = /^ {0,3}(\$\$|\\\[) *$/;
const HEADING = /^ {0,3}(#{1,6})(?: +(.*))?$/;
const UNDERLINE = /^ {0,3}(=+|-{2,}) *$/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( {0,3})(?:[-*+]|(\d{1,9})[.)])(?: {1,4}|$)/;
const ALIGNMENT = /^:?-+:?$/;

const indentOf = (line) => (line[0] === "\t" ? 4 : line.search(/[^ ]|$/));
const dedent = (line, most) => line.slice(Math.min(line[0] === "\t" ? 1 : indentOf(line), most));
const isBlank = (line) => !line.trim();
const startsBlock = (line) => [FENCE, MATH, HEADING, RULE, QUOTE, ITEM].some((each) => each.test(line));

/** The index of the first line from `start` on for which `holds` is false. */
function skip(lines, start, holds) {
  while (start < lines.length && holds(lines[start], start)) start++;
  return start;
}

// Each reader returns nothing if its kind of block does not begin at `lines[start]`. Otherwise it
// returns the index after the block, and a function that builds its element.

function readFence(lines, start) {
  const [, indent, fence, language] = FENCE.exec(lines[start]) ?? [];
  if (!fence) return null;
  const closing = new RegExp(`^ {0,3}${fence}+ *$`);
  const end = skip(lines, start + 1, (line) => !closing.test(line));
  const code = () => lines.slice(start + 1, end).map((line) => dedent(line, indent.length));
  return [end + 1, () => codeBlock(code().join("\n"), language)];
}

function readIndentedCode(lines, start) {
  if (indentOf(lines[start]) < 4) return null;
  const end = skip(lines, start, (line) => isBlank(line) || indentOf(line) >= 4);
  const code = () => lines.slice(start, end).map((line) => dedent(line, 4));
  return [end, () => codeBlock(code().join("\n").trimEnd(), "")];
}

function codeBlock(code, language) {
  const body = element("pre", { tabIndex: 0 }, element("code", {}, highlight(code, language)));
  const copy = copyButton("button.quiet", "Copy", () => body.textContent); // which grows with the stream
  return element("div.code", {}, element("header", {}, element("span", {}, language), copy), body);
}

/** Displayed TeX is shown as its source, in which a line such as "+ b" is not a list. */
function readMath(lines, start) {
  const opening = MATH.exec(lines[start])?.[1];
  if (!opening) return null;
  const closing = opening === "$$" ? "$$" : "\\]";
  const last = skip(lines, start + 1, (line) => !isBlank(line) && !line.includes(closing));
  return [last + 1, () => element("pre.math", {}, lines.slice(start, last + 1).join("\n").trim())];
}

function readHeading(lines, start) {
  const [, marks, text = ""] = HEADING.exec(lines[start]) ?? [];
  const build = () => element(`h${marks.length}`, {}, renderInline(text.trim().replace(/ #+$/, "")));
  return marks && [start + 1, build];
}

function readRule(lines, start) {
  return RULE.test(lines[start]) && [start + 1, () => element("hr")];
}

function readQuote(lines, start, depth) {
  const end = skip(lines, start, (line) => QUOTE.test(line));
  const inner = () => lines.slice(start, end).map((line) => line.replace(QUOTE, ""));
  return end > start && [end, () => element("blockquote", {}, render(inner(), depth + 1))];
}

/** The lines of the list item at `lines[start]`, without its marker and their common indent. */
function linesOfItem(lines, start, [marker, spaces]) {
  // Models often indent by two under "1. ", which is less than CommonMark asks for.
  const isIndented = (line) => !isBlank(line) && indentOf(line) >= spaces.length + 2;
  const continues = (line, index) => !isBlank(lines[index - 1]) && !startsBlock(line);
  const end = skip(lines, start + 1, (line, index) => isBlank(line) || isIndented(line) || continues(line, index));
  const rest = lines.slice(start + 1, end);
  const indent = rest.filter(isIndented).reduce((least, line) => Math.min(least, indentOf(line)), marker.length);
  return [lines[start].slice(marker.length), ...rest.map((line) => dedent(line, indent))];
}

function readList(lines, start, depth) {
  const first = ITEM.exec(lines[start]);
  if (!first) return null;
  const [items, isOrdered] = [[], Boolean(first[2])];
  const kindOf = (marker) => marker[0].trim().at(-1); // another bullet or delimiter starts another list
  let [end, marker] = [start, first];
  while (marker && kindOf(marker) === kindOf(first) && !RULE.test(lines[end])) {
    items.push(linesOfItem(lines, end, marker));
    end += items.at(-1).length;
    marker = ITEM.exec(lines[end] ?? "");
  }
  const build = () => items.map((item) => element("li", {}, render(item, depth + 1)));
  return [end, () => (isOrdered ? element("ol", { start: first[2] }, build()) : element("ul", {}, build()))];
}

function cellsOf(line) {
  const cells = line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/);
  return cells.map((cell) => cell.trim().replaceAll("\\|", "|"));
}

function readTable(lines, start) {
  if (!lines[start].includes("|") || !lines[start + 1]?.includes("|")) return null;
  const alignments = cellsOf(lines[start + 1]);
  if (!alignments.every((each) => ALIGNMENT.test(each))) return null;
  const end = skip(lines, start + 2, (line) => line.includes("|"));
  const row = (line, tag) => {
    const cells = cellsOf(line).map((text, column) => {
      const marks = alignments[column] ?? "";
      const side = !marks.endsWith(":") ? "" : marks.startsWith(":") ? ".center" : ".right";
      return element(tag + side, {}, renderInline(text, { isInCell: true }));
    });
    return element("tr", {}, cells);
  };
  const build = () => {
    const body = element("tbody", {}, lines.slice(start + 2, end).map((line) => row(line, "td")));
    const table = element("table", {}, element("thead", {}, row(lines[start], "th")), body);
    return element("div.scrolls", { tabIndex: 0 }, table);
  };
  return [end, build];
}

function readParagraph(lines, start) {
  const ends = (line, i) => isBlank(line) || startsBlock(line) || UNDERLINE.test(line) || readTable(lines, i);
  const end = skip(lines, start + 1, (line, index) => !ends(line, index));
  const text = () => renderInline(lines.slice(start, end).map((line) => line.trim()).join("\n"));
  if (!UNDERLINE.test(lines[end] ?? "")) return [end, () => element("p", {}, text())];
  return [end + 1, () => element(lines[end].includes("=") ? "h1" : "h2", {}, text())];
}

const READERS = [readIndentedCode, readFence, readMath, readHeading, readRule, readQuote, readList, readTable];

function readBlock(lines, start, depth) {
  for (const read of READERS) {
    const block = read(lines, start, depth);
    if (block) return block;
  }
  return readParagraph(lines, start);
}

/** Yield each block's source, and the function that builds it. */
function* blocksOf(lines, depth) {
  let start = 0;
  while ((start = skip(lines, start, isBlank)) < lines.length) {
    const [end, build] = readBlock(lines, start, depth);
    yield { source: lines.slice(start, end).join("\n"), build };
    start = end;
  }
}

function render(lines, depth) {
  if (depth > MAX_DEPTH) return [element("p", {}, lines.join("\n"))];
  return Array.from(blocksOf(lines, depth), (block) => block.build());
}

/** Shows a text that grows. Only blocks whose source has changed are built again, and patched in. */
export class MarkdownView {
  element = element("div.markdown");
  #sources = [];

  show(text) {
    const blocks = [...blocksOf(text.split(/\r\n?|\n/), 0)];
    const shown = [...this.element.children];
    blocks.forEach(({ source, build }, index) => {
      if (!shown[index]) this.element.append(build());
      else if (source !== this.#sources[index]) patch(shown[index], build());
    });
    for (const extra of shown.slice(blocks.length)) extra.remove();
    this.#sources = blocks.map((block) => block.source);
  }
}
