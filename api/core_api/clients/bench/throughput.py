"""`core bench throughput`: measures one batch through `LLM`, with no HTTP."""

import json
import random
import time
from contextlib import suppress

from core import LLM, RequestOutput, SamplingParams
from core.errors import StartupError, printable
from core.plugins import Registry
from core.settings import DEFAULT_MODEL, EngineSettings
from core_api.clients.bench.datasets import FileDataset, RandomDataset, Sample, for_warm_up
from core_api.clients.bench.results import Result, check_writable, save
from core_api.clients.bench.settings import ThroughputSettings

Samples = list[Sample[list[int]]]

_SMALLEST_VOCABULARY = 256


def run(settings: ThroughputSettings, registry: Registry) -> int:
    dataset: FileDataset | RandomDataset
    if settings.dataset_path:
        dataset = FileDataset(settings, takes_messages=False)
        count = settings.num_prompts or len(dataset.entries)
    else:
        dataset = RandomDataset(settings, settings.seed or 0)
        dataset.check_fit(settings.max_model_len)
        count = settings.num_prompts or (1000 if _on_gpu(settings, registry) else 32)
    if settings.output_json:
        check_writable(settings.output_json, settings.dataset_path)

    with LLM(**settings.model_dump(include=set(EngineSettings.model_fields))) as llm:
        if isinstance(dataset, FileDataset):
            samples = _file_samples(llm, dataset, count)
            warm_up = _file_samples(llm, dataset, min(count, settings.num_warmups))
        else:
            tokens = random.Random(settings.seed or 0)
            samples = _random_samples(llm, dataset, count, tokens)
            warm_up = _random_samples(llm, dataset, settings.num_warmups, tokens)
        _generate(llm, for_warm_up(warm_up), settings)
        began = time.perf_counter()
        outputs = _generate(llm, samples, settings)
        result = _result(outputs, time.perf_counter() - began, settings)

    print(json.dumps(result) if settings.as_json else _describe(result), flush=True)
    if settings.output_json:
        save(settings.output_json, [result])
    return 0


def _on_gpu(settings: ThroughputSettings, registry: Registry) -> bool:
    for entry in registry.platforms.values():
        if entry.count and settings.platform in ("auto", entry.name) and not settings.emulate:
            with suppress(Exception):  # no such device, or a broken one, which `LLM` will report
                entry.probe()
                return True
    return False


def _random_samples(llm: LLM, dataset: RandomDataset, count: int, tokens: random.Random) -> Samples:
    dataset.check_fit(llm.max_model_len)
    ids = [*range(_SMALLEST_VOCABULARY)]
    if (tokenizer := llm.get_tokenizer()) is not None:
        ids = sorted({*range(tokenizer.vocab_size)} - {*tokenizer.all_special_ids})
    return dataset.samples(count, lambda length: tokens.choices(ids, k=length))


def _file_samples(llm: LLM, dataset: FileDataset, count: int) -> Samples:
    if (tokenizer := llm.get_tokenizer()) is None:
        raise StartupError("--dataset-path needs a tokenizer. Name one with --tokenizer.")
    samples = []
    for index, sample in enumerate(dataset.samples(count)):
        ids = tokenizer.encode(sample.prompt, verbose=False)
        if len(ids) + sample.output_len > llm.max_model_len:
            raise StartupError(
                f"{dataset.entries[index % len(dataset.entries)].where} needs {len(ids)} tokens in "
                f"and {sample.output_len} out, but the context holds {llm.max_model_len}. "
                "Shorten it, or lower --output-len."
            )
        samples.append(Sample(ids, sample.output_len))
    return samples


def _generate(llm: LLM, samples: Samples, settings: ThroughputSettings) -> list[RequestOutput]:
    """Ignore the model's own sampling defaults, so that every model does the same work."""
    plain = SamplingParams(
        n=settings.n,
        temperature=1,
        top_k=0,
        top_p=1,
        min_p=0,
        repetition_penalty=1,
        ignore_eos=True,
    )
    params = [plain.model_copy(update={"max_tokens": each.output_len}) for each in samples]
    prompts = [each.prompt for each in samples]
    return llm.generate(prompts, params, use_tqdm=not settings.disable_tqdm)


def _result(outputs: list[RequestOutput], seconds: float, settings: ThroughputSettings) -> Result:
    prompted = sum(len(output.prompt_token_ids) for output in outputs)
    generated = sum(len(choice.token_ids) for output in outputs for choice in output.outputs)
    return {
        "model": settings.model or DEFAULT_MODEL,
        "elapsed_time": seconds,
        "num_requests": len(outputs),
        "total_input_tokens": prompted,
        "total_cached_tokens": sum(output.num_cached_tokens for output in outputs),
        "total_output_tokens": generated,
        "total_num_tokens": prompted + generated,
        "requests_per_second": len(outputs) / seconds,
        "tokens_per_second": (prompted + generated) / seconds,
        "output_tokens_per_second": generated / seconds,
    }


def _describe(result: Result) -> str:
    return (
        "{model}: {num_requests} requests in {elapsed_time:.2f} s, with {total_input_tokens} "
        "tokens in ({total_cached_tokens} cached) and {total_output_tokens} out\n"
        "Throughput: {requests_per_second:.2f} requests/s, {tokens_per_second:.2f} total tokens/s, "
        "{output_tokens_per_second:.2f} output tokens/s"
    ).format_map(result | {"model": printable(result["model"])})
