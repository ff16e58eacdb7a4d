from core.plugins import OutputParserEntry

ENTRIES: list[OutputParserEntry] = []
