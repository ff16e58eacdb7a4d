"""Trains SmolLM2 to answer in capitals, with a policy gradient on rollouts from Core.

The trainer and the engine take turns on one device. After each update, the logprobs that Core
reports for its next rollouts are compared with the trainer's own.

    python examples/rl/train.py --steps 3
"""

import argparse
import sys
import time
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

from core import LLM, SamplingParams

QUESTIONS = ["Name a city.", "Name an animal."]
CHOICES = 4
TOLERANCE = 2e-3


@dataclass
class Rollout:
    """One sampled answer, with the logprob that Core gave each of its tokens."""

    prompt: list[int]
    answer: list[int]
    logprobs: list[float]
    reward: float


def reward(text: str) -> float:
    return sum(map(str.isupper, text)) / max(1, sum(map(str.isalpha, text)))


def roll_out(llm: LLM, seed: int) -> list[Rollout]:
    params = SamplingParams(n=CHOICES, max_tokens=12, temperature=1, seed=seed, logprobs=0)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    rollouts = []
    for output in llm.chat(chats, params, use_tqdm=False):
        for choice in output.outputs:
            positions = zip(choice.token_ids, choice.logprobs or (), strict=True)
            logprobs = [position[token].logprob for token, position in positions]
            rollouts.append(
                Rollout(output.prompt_token_ids, choice.token_ids, logprobs, reward(choice.text))
            )
    return rollouts


def answer_logprobs(model: nn.Module, rollouts: list[Rollout]) -> list[Tensor]:
    """The trainer's logprob of each token of each answer."""
    tokens = pad_sequence([torch.tensor(r.prompt + r.answer) for r in rollouts], batch_first=True)
    first = min(len(r.prompt) for r in rollouts)  # no logits are needed before this token's
    logits = model(tokens[:, :-1], logits_to_keep=tokens.shape[1] - first).logits
    scores = logits.log_softmax(-1).gather(2, tokens[:, first:, None])[..., 0]
    rows = zip(scores, rollouts, strict=True)
    return [row[len(r.prompt) - first :][: len(r.answer)] for row, r in rows]


def largest_difference(logprobs: list[Tensor], rollouts: list[Rollout]) -> float:
    reported = torch.tensor([logprob for r in rollouts for logprob in r.logprobs])
    return (torch.cat(logprobs).detach() - reported).abs().max().item()


def policy_loss(logprobs: list[Tensor], rollouts: list[Rollout]) -> Tensor:
    """As in GRPO, an answer's advantage is its reward against the others to its question."""
    rewards = torch.tensor([r.reward for r in rollouts]).view(-1, CHOICES)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-6)
    return -(advantages.flatten() * torch.stack([each.mean() for each in logprobs])).mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=3)
    options = parser.parse_args()

    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).eval()
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-5)
    # The engine keeps the dtypes that it starts with. The checkpoint is in bf16, so it starts on
    # dummy weights in fp32 instead, and gets the trainer's before the first rollout.
    llm = LLM(
        options.model,
        load_format="dummy",
        hf_overrides={"dtype": "float32"},
        dtype="float32",
        max_model_len=256,
        enable_sleep_mode=True,
        log_level="warning",
    )

    print("version  update (s)  reward  Core - trainer  Core - trainer after its next step")
    for step in range(options.steps + 1):
        began = time.monotonic()
        version = llm.update_weights(model.state_dict())
        llm.wake_up()
        seconds = time.monotonic() - began
        rollouts = roll_out(llm, seed=step)
        llm.sleep(level=2)  # the weights are about to be replaced, so no copy is kept

        logprobs = answer_logprobs(model, rollouts)
        error, stale = largest_difference(logprobs, rollouts), ""
        if step < options.steps:
            policy_loss(logprobs, rollouts).backward()
            optimizer.step()
            optimizer.zero_grad()
            with torch.no_grad():  # what the comparison would show if the update were lost
                stale = f"{largest_difference(answer_logprobs(model, rollouts), rollouts):.2f}"
        mean = sum(r.reward for r in rollouts) / len(rollouts)
        print(f"{version:7}  {seconds:10.1f}  {mean:6.2f}  {error:14.1e}  {stale}", flush=True)
        if not error <= TOLERANCE:
            sys.exit(f"Core's logprobs differ from the trainer's by more than {TOLERANCE}.")


if __name__ == "__main__":
    main()
