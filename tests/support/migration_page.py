"""The tables of docs/migration.md, from the verdicts that the command line applies."""

TITLES = {
    "same": "The same",
    "mapped": "Mapped",
    "accepted": "Accepted, with a note in the log",
    "refused": "Refused",
}


def verdict_tables(rows):
    sections = []
    for verdict, title in TITLES.items():
        own = [row for row in rows if row.verdict == verdict]
        if verdict == "same":
            body = ", ".join(map(_flags, own)) + "."
        else:
            heading = f"| Flags | {'Instead' if verdict == 'refused' else 'Here'} |\n|---|---|\n"
            body = heading + "\n".join(f"| {_flags(row)} | {_text(row)} |" for row in own)
        sections.append(f"### {title}\n\n{body}")
    return "\n\n".join(sections)


def _flags(row):
    return ", ".join(f"`--{name}`" for name in row.names)


def _text(row):
    allowed = ", ".join(f"`{value}`" for value in row.allowed)
    return row.text + (f" Accepted: {allowed}." if allowed else "")
