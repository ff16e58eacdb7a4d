"""Markdown as models write it."""

CASES = [
    "# One\n\n## Two ##\n\ntext\nmore text\n\n---\n\nTitle\n=====\n\n#hashtag",
    "*a* **b** ***c*** _d_ __e__ ~~f~~ **a *b* c** *a **b** c* **Note:** this",
    "snake_case_name, 2 * 3 * 4, a ** b, ~5 and **unclosed",
    r"\*not emphasis\* and a back\slash, `a * b`, `` a ` b ``, and ` alone",
    "- a\n- b\n  - c\n    - d\n- e\n\n1. one\n2. two\n   - inner\n\ntext",
    "3. three\n\n   more\n\n4. four\n   ```sh\n   ls  -l\n   ```\n5) five",
    "Steps:\n* first\nlazy\n* second\n\t* tabbed\n\n* * *",
    "> quoted **text**\n> - item\n>\n> > nested\n\nafter",
    "```python\ndef f():\n\treturn '<b>'  # **x**\n\n```\n\n~~~\n```\n~~~\n\n    indented\n\nend",
    "````md\n```\ninner\n```\n````\n```js\nunfinished(",
    "Intro\n| a | b | c |\n|:--|:-:|--:|\n| `x` | **y** | p \\| q |\n| 1 | 2 | 3 |\n\na | b",
    '[text](https://a.example/x_(y)) [**b**](http://b.example "title") <https://c.example>',
    "[https://a.example](https://a.example) [no target] and [a](b c)",
    "<div onclick=x>a & b</div>\n\n<!-- c -->",
    "# Title\r\n\r\n- a\r\n- b\r\n\r\n```\r\ncode\r\n```\r\n",
    "*   **A:** one\n    *   two\n        1.  three\n\n            ```c\n            f();\n",
    "[a](javascript:f()) [b](JaVaScRiPt:f()) ![c](data:text/html,x) <javascript:f()>",
    "From $5 to **$10**, or *$15-$20*.<br>",
]
"""Texts on which the page must agree with markdown-it."""

EXTENSIONS = {
    "1. Run:\n  ```\n  if a:\n      b\n  ```": (
        "<ol><li>Run:<pre><code>if a:\n    b</code></pre></li></ol>"
    ),
    "| a |\n|---|\n| b<br>`<br>` |": (
        "<table><thead><tr><th>a</th></tr></thead>"
        "<tbody><tr><td>b<br><code>&lt;br&gt;</code></td></tr></tbody></table>"
    ),
    "So\n\\[\na\n+ b\n\\]\n$$\nc\n=\nd\n$$\nend": (
        "<p>So</p><pre>\\[\na\n+ b\n\\]</pre><pre>$$\nc\n=\nd\n$$</pre><p>end</p>"
    ),
    r"${a}_{1} + {b}_{2}$, $ \{c\} $, \(d*e*f\)": (
        r"<p>${a}_{1} + {b}_{2}$, $ \{c\} $, \(d*e*f\)</p>"
    ),
    "**注意。**见https://a.example/x。好": (
        '<p><strong>注意。</strong>见<a href="https://a.example/x">https://a.example/x</a>。好</p>'
    ),
}
"""Texts that CommonMark would garble, and the HTML that their writers mean."""

HOSTILE = [
    *("*" * 50_000, "*a " * 20_000 + "a* " * 20_000, "[" * 50_000, "[a](" * 10_000),
    *("`a" * 20_000, "\\[" * 20_000, "> " * 5_000 + "a", "- " * 5_000 + "a", "$$" * 20_000),
    "$a " * 20_000,
]
"""Texts that overflow the stack of a naive parser, or take it quadratic time."""
