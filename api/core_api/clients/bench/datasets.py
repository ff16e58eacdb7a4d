"""A benchmark's prompts. No two runs share a prefix, so a warm prefix cache cannot skew results."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from core.errors import StartupError
from core_api.clients.bench.prompt_file import Messages, PromptEntry, read_prompts
from core_api.clients.bench.settings import DatasetSettings

P = TypeVar("P")
Token = TypeVar("Token")

INPUT_LEN, OUTPUT_LEN, WARM_UP_LEN = 1024, 128, 16

# With a leading space, each of these words is a single token in nearly any tokenizer.
_VOCABULARY = """
able about act add age air all also area arm art ask back bad bank base bed best big bit black
blue board body book box boy bring build call can car care case cause change child city class
clear close cold come cost course cut dark data day deal deep dog door draw drive each early
earth east end even eye face fact fall far fast feel field file film find fire first fish five
floor food foot force form four free friend front full game girl give good great green ground
group grow half hand hard head hear heart help high hold home hope hour house idea job keep key
kind know land large last law lead learn leave left level life light line list live long look
love low main make man map mark mean meet mind money month move music name near need new next
night north note now number old open order page paper part party pay people place plan play
point power price put read real red rest right river road rock room round rule run say school
sea see send set short show side sign size small song sound south space stand star start state
step stop story street study sun table take talk team tell test thing think three time top town
tree true try turn two use view voice walk wall want war watch water way week west white wide
win wind word work world write year young
"""
WORDS = [f" {word}" for word in _VOCABULARY.split()]


@dataclass(frozen=True)
class Sample(Generic[P]):
    """One request of a benchmark: a prompt, and how many tokens to generate."""

    prompt: P
    output_len: int


def fresh_words(count: int) -> list[str]:
    """Return random words. They are never seeded, since a server's cache outlives a run."""
    return random.Random().choices(WORDS, k=count)


class RandomDataset:
    """Makes random prompts, with the lengths that the flags ask for."""

    def __init__(self, settings: DatasetSettings, seed: int) -> None:
        self.input_len = settings.input_len or settings.random_input_len or INPUT_LEN
        self.output_len = settings.output_len or settings.random_output_len or OUTPUT_LEN
        self._prefix_len = settings.random_prefix_len
        self._ratio = settings.random_range_ratio
        self._seed = seed

    def check_fit(self, context: int | None) -> None:
        prompt = self._prefix_len + self._length_range(self.input_len)[1]
        output = self._length_range(self.output_len)[1]
        if context and prompt + output > context:
            raise StartupError(
                f"A request would have up to {prompt} tokens in and {output} out, but the context "
                f"holds {context}. Lower --input-len or --output-len."
            )

    def samples(
        self, count: int, draw: Callable[[int], list[Token]], added: int = 0
    ) -> list[Sample[list[Token]]]:
        """Return samples whose lengths are the same on every call.

        `draw` supplies random tokens. `added` is how many the server will add to each prompt.
        """
        lengths, prefix = random.Random(self._seed), draw(self._prefix_len)
        return [
            Sample(
                prefix + draw(max(1, lengths.randint(*self._length_range(self.input_len)) - added)),
                lengths.randint(*self._length_range(self.output_len)),
            )
            for _ in range(count)
        ]

    def _length_range(self, length: int) -> tuple[int, int]:
        spread = math.ceil(round(length * self._ratio, 6))
        return max(1, length - spread), length + spread


class FileDataset:
    """Takes prompts from the file that --dataset-path names."""

    def __init__(self, settings: DatasetSettings, takes_messages: bool) -> None:
        assert settings.dataset_path
        self.entries = read_prompts(settings.dataset_path)
        self._output_len = settings.output_len or settings.random_output_len
        for entry in self.entries:
            if not takes_messages and not isinstance(entry.prompt, str):
                raise StartupError(
                    f'{entry.where} has "messages", which only `core bench serve --backend '
                    'openai-chat` sends. Use that, or give a "prompt".'
                )

    def samples(self, count: int) -> list[Sample[str | Messages]]:
        """Return samples in the file's order, repeating the file if necessary.

        Each pass puts a new random tag before its prompts. So they share prefixes with each other
        just as they do in the file, and with nothing that was sent before.
        """
        samples: list[Sample[str | Messages]] = []
        while len(samples) < count:
            tag = "".join(fresh_words(4)).strip() + "\n"
            samples += [self._tagged(entry, tag) for entry in self.entries[: count - len(samples)]]
        return samples

    def _tagged(self, entry: PromptEntry, tag: str) -> Sample[str | Messages]:
        output_len = self._output_len or entry.output_tokens or OUTPUT_LEN
        if isinstance(entry.prompt, str):
            return Sample(tag + entry.prompt, output_len)
        first, *rest = entry.prompt
        return Sample([first | {"content": tag + first["content"]}, *rest], output_len)


def for_warm_up(samples: list[Sample[P]]) -> list[Sample[P]]:
    """Return the samples with short outputs."""
    return [Sample(each.prompt, min(each.output_len, WARM_UP_LEN)) for each in samples]
