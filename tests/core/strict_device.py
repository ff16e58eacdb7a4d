"""A stand-in for the model runner, for the scheduler's tests.

Every cache entry holds a hash of all the tokens up to it. A step checks each page that a real
layer would read, so a page that was released, shared or reused wrongly fails at once.
"""

import random

from core.step.schedule import StepResult

WRONG = 99  # a draft that is never accepted


def extend(digest, token):
    return hash((digest, token))


def next_token(context):
    digest = 0
    for token in context:
        digest = extend(digest, token)
    return digest % 23


class Row:
    def __init__(self, admission):
        self.tokens, self.digests = [], [0]  # by length
        self.tables = [dict(enumerate(pages)) for pages in admission.pages]
        self.computed = admission.computed
        for token in admission.tokens:
            self.append(token)

    def append(self, token):
        self.tokens.append(token)
        self.digests.append(extend(self.digests[-1], token))

    def truncate(self, length):
        del self.tokens[length:], self.digests[length + 1 :]


class Device:
    def __init__(self, groups, page_size, lookahead):
        self.groups, self.page_size, self.lookahead = groups, page_size, lookahead
        self.rows, self.memory, self.luck = {}, {}, random.Random(0)

    def execute(self, step):
        for new in step.admissions:
            self.rows[new.row] = Row(new)
        for group, row, column, page in step.new_pages:
            assert not self.rows[row].tables[group].get(column)
            self.rows[row].tables[group][column] = page
        result, starts = StepResult({}), [self.rows[row].computed for row in step.rows]
        decoding = len(step.sampled) == sum(step.token_counts)
        drafts = self.luck.randint(0, self.lookahead) if decoding else 0
        for index, (row, count) in enumerate(zip(step.rows, step.token_counts, strict=True)):
            tokens = self.run(self.rows[row], count, drafts, index in step.sampled)
            if tokens:
                result.tokens[index] = tokens
        for span in step.prompt_logprobs:  # a "logprob" is its position
            assert 0 <= span.skip < span.skip + span.count <= step.token_counts[span.index]
            first = starts[span.index] + span.skip
            result.prompt_logprobs[span.index] = list(range(first, first + span.count))
        return result

    def run(self, row, count, drafts, samples):
        start, accepted = row.computed, self.luck.randint(0, drafts)
        for draft in range(drafts):
            row.append(row.digests[-1] % 23 if draft < accepted else WRONG)
        for number, group in enumerate(self.groups):
            self.check_reads(row, number, group, start)
            end = start + count + drafts
            for length in range(start + 1, end + 1):
                needed = drafts or length == end
                if place := self.place(row, number, group, length, needed):
                    self.memory[place] = row.digests[length]
        row.computed = start + count + accepted
        if not samples:
            return []
        row.truncate(row.computed)
        row.append(row.digests[-1] % 23)
        return row.tokens[start + count :]

    def check_reads(self, row, number, group, computed):
        first = (
            computed
            if group.kind == "state"
            else computed - group.window + 2
            if group.window
            else 1
        )
        # Far back, one entry of each page will do, since pages are handed out whole.
        first, recent = max(first, 1), max(first, 1, computed - 2 * self.page_size)
        page_ends = range(-(-first // self.page_size) * self.page_size, recent, self.page_size)
        for length in (
            (first, *page_ends, *range(recent, computed + 1)) if first <= computed else ()
        ):
            # Only drafts that run past a request's end have no page, and their tokens are dropped.
            if place := self.place(row, number, group, length, True):
                assert self.memory.get(place) == row.digests[length], (group, length)
            else:
                assert length % group.ratio or (self.lookahead and length > computed - 20)

    def place(self, row, number, group, length, needed):
        """Where the group keeps what it knows after `length` tokens, if anywhere."""
        table = row.tables[number]
        if group.kind == "state":
            boundary, beyond = divmod(length, self.page_size)
            checkpoint = not beyond and table.get(self.lookahead + boundary)
            slot = checkpoint or (needed and table[length % (self.lookahead + 1)])
            return slot and (number, slot)
        column, offset = divmod(length - 1, group.tokens_per_page(self.page_size))
        return length % group.ratio == 0 and table.get(column) and (number, table[column], offset)
