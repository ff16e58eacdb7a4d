"""Markdown as models write it, on which the page must agree with markdown-it."""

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
]
HOSTILE = [
    *("*" * 50_000, "*a " * 20_000 + "a* " * 20_000, "[" * 50_000, "[a](" * 10_000),
    *("`a" * 20_000, "\\[" * 20_000, "> " * 5_000 + "a", "- " * 5_000 + "a", "$$" * 20_000),
]
"""Texts that overflow the stack of a naive parser, or take it quadratic time."""
