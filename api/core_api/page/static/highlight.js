// Colours the comments, strings, numbers and keywords of code, by rules that many languages share.

import { element } from "./dom.js";

const KEYWORDS = `and as async await break case catch class const continue def defer del do done elif
  else enum esac except export extends false fi finally fn for from func function if impl import in
  interface is lambda let match mut namespace new nil not null or package pass private pub public
  raise return self static struct switch then this throw trait true try use using var void while
  with yield None True False SELECT FROM WHERE JOIN ON GROUP ORDER BY INSERT INTO VALUES UPDATE SET
  DELETE CREATE TABLE AND OR NOT AS`.split(/\s+/);

const COMMENTS = [
  [/(?<!\S)#.*/, "python py sh bash shell zsh ruby rb perl r yaml yml toml dockerfile make"],
  [/\/\/.*|\/\*[^]*?(?:\*\/|$)/, "c cpp c++ cuda cs csharp go java js javascript jsx json kotlin php rust swift ts tsx typescript"],
  [/--.*/, "sql lua haskell"],
];
const STRING = /"""[^]*?(?:"""|$)|'''[^]*?(?:'''|$)|"(?:[^"\\\n]|\\.){0,2000}"|'(?:[^'\\\n]|\\.){0,2000}'/;
const NUMBER = /\b\d[\w.]*/;

const SYNTAXES = new Map(
  COMMENTS.flatMap(([comment, languages]) => {
    const parts = { comment, string: STRING, number: NUMBER, keyword: new RegExp(`\\b(?:${KEYWORDS.join("|")})\\b`) };
    const source = Object.entries(parts).map(([kind, part]) => `(?<${kind}>${part.source})`);
    return languages.split(" ").map((language) => [language, new RegExp(source.join("|"), "g")]);
  }),
);

/** Return a list of nodes and strings. Code in any other language stays plain. */
export function highlight(code, language) {
  const syntax = SYNTAXES.get(language.toLowerCase());
  const nodes = [];
  let done = 0;
  for (const match of syntax ? code.matchAll(syntax) : []) {
    const kind = Object.keys(match.groups).find((each) => match.groups[each]);
    nodes.push(code.slice(done, match.index), element(`span.${kind}`, {}, match[0]));
    done = match.index + match[0].length;
  }
  return [...nodes, code.slice(done)];
}
