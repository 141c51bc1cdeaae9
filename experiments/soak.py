"""Mixed requests from several clients at once, some malformed, hostile or abandoned, within a memory limit.

python -m experiments.soak granite.gguf --memory 1G
"""

import argparse
import json
import math
import random
import sys
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import colibri_jax
from colibri_jax.lab.prose import prose
from colibri_jax.notation.sizes import MIB, format_size, parse_size
from experiments.client import Client, serving
from experiments.harness import print_table
from experiments.hostile import REQUESTS, held_bytes, largest_responses, watching, with_traps

CHAT, CONTEXT, QUESTIONS = "/v1/chat/completions", 512, 40
CHOICES = ["Yes", "No", "It depends"]
SCHEMA = {
    "type": "object",
    "properties": {"code": {"type": "boolean"}},
    "required": ["code"],
    "additionalProperties": False,
}
MALFORMED = (
    b'{"messages": [{"role": "user", "content": "cut o',
    b"[" * 5000,
    b"\xff\xfe{}",
    b'{"messages": "hello"}',
    b'{"messages": [{"role": "user", "content": "a"}], "grammar": "root ::= x"}',
    b'{"padding": [' + b"[1]," * 900_000 + b"1]}",
    json.dumps({"messages": [{"role": "user", "content": prose(9000)}]}).encode(),
    b" " * 5_000_000,
)


def questions(model: Path) -> list[dict[str, Any]]:
    """With their right answers, from the library, alone and with all weights in memory."""
    found = []
    with colibri_jax.load(model, context=CONTEXT, prefix_reuse=False, speculation=False) as loaded:
        for number in range(QUESTIONS):
            system = f"You explain texts briefly. {prose(20, 500 * (number % 3))}"
            user = {"role": "user", "content": f"Is this about programs? {prose(3 + 5 * (number % 13), 97 * number)}"}
            messages = [{"role": "system", "content": system}, user]
            options = {"max_tokens": 4 + number % 12, "temperature": 0.8 * (number % 2), "seed": number}
            answer, decision = loaded.generate(messages, **options), loaded.decide(messages, CHOICES)
            body = {"messages": messages, **options}
            found.append({"body": body, "answer": answer, "decision": decision, "ids": loaded.tokenize(messages)})
    return found


def chat(client: Client, question: dict[str, Any]) -> bool:
    status, found = client.call(CHAT, question["body"] | {"logprobs": True, "top_logprobs": 3})
    return (
        status == 200
        and [t["logprob"] for t in found["choices"][0]["logprobs"]["content"]] == question["answer"].logprobs
    )


def stream(client: Client, question: dict[str, Any]) -> bool:
    pieces = (chunk["choices"][0]["delta"].get("content", "") for _, chunk in client.events(CHAT, question["body"]))
    return "".join(pieces) == question["answer"].text


def completion(client: Client, question: dict[str, Any]) -> bool:
    options = {key: value for key, value in question["body"].items() if key != "messages"}
    status, found = client.call("/v1/completions", {"prompt": question["ids"], "n": 2, **options})
    return status == 200 and found["choices"][0]["text"] == question["answer"].text


def message(client: Client, question: dict[str, Any]) -> bool:
    """This API has no seed, so a sampled answer is drawn again without a temperature, through the other."""
    body = {key: value for key, value in question["body"].items() if key != "seed"} | {"temperature": 0}
    status, found = client.call("/v1/messages", body)
    is_sampled = question["body"]["temperature"]
    text = client.call(CHAT, body)[1]["choices"][0]["message"]["content"] if is_sampled else question["answer"].text
    return status == 200 and found["content"][0]["text"] == text


def schema(client: Client, question: dict[str, Any]) -> bool:
    wanted = {"type": "json_schema", "json_schema": {"schema": SCHEMA}}
    status, found = client.call(CHAT, question["body"] | {"response_format": wanted, "max_tokens": 40})
    return status == 200 and json.loads(found["choices"][0]["message"]["content"]) in ({"code": True}, {"code": False})


def decision(client: Client, question: dict[str, Any]) -> bool:
    status, found = client.call("/v1/decide", {"messages": question["body"]["messages"], "choices": CHOICES})
    expected = question["decision"].probabilities
    return status == 200 and all(abs(found["probabilities"][choice] - expected[choice]) < 1e-9 for choice in CHOICES)


def tokenizing(client: Client, question: dict[str, Any]) -> bool:
    return client.call("/tokenize", {"messages": question["body"]["messages"]})[1].get("tokens") == question["ids"]


def disconnect(client: Client, question: dict[str, Any]) -> bool:
    """Before the first token, or after it."""
    body = question["body"] | {"max_tokens": CONTEXT, "ignore_eos": True}
    if question["body"]["seed"] % 2:
        return bool(next(client.events(CHAT, body)))
    connection = client.send(CHAT, body)
    time.sleep(0.3)
    connection.close()
    return client.call("/health")[0] == 200


def malformed(client: Client, question: dict[str, Any]) -> bool:
    """A body of megabytes may also find the room for uploads taken by stalled ones."""
    status, found = client.call(CHAT, body := MALFORMED[question["body"]["seed"] % len(MALFORMED)])
    return (status in (400, 413) or (status in (408, 429) and len(body) > MIB)) and bool(found["error"]["message"])


def hostile(client: Client, question: dict[str, Any]) -> bool:
    cases = [case for case in REQUESTS.values() if case[0] is not largest_responses]
    send, expected = cases[question["body"]["seed"] % len(cases)]
    return send(client) == [expected]


def largest_response(client: Client, question: dict[str, Any]) -> bool:
    return largest_responses(client, 1) == [200]


KINDS: tuple[Callable[[Client, dict[str, Any]], bool], ...] = (
    *(chat, stream, completion, message, schema, decision, tokenizing, disconnect, malformed),
)
RARE_KINDS = {hostile: 0.02, largest_response: 0.001}  # Their shares of all requests. Each takes seconds.


def attempt(client: Client, task: tuple[Any, dict[str, Any]]) -> tuple[str, bool, int]:
    kind, question = task
    return kind.__name__, kind(client, question), held_bytes(client.pid)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--memory", type=parse_size, default="1G", help="The budget, and a cgroup's limit.")
    parser.add_argument("--requests", type=int, default=500)
    parser.add_argument("--clients", type=int, default=8)
    arguments = parser.parse_args()
    pick, asked = random.Random(0).choice, questions(arguments.model)
    rare = [kind for kind, share in RARE_KINDS.items() for _ in range(math.ceil(share * arguments.requests))]
    tasks = [(kind, pick(asked)) for kind in rare + [pick(KINDS) for _ in range(arguments.requests - len(rare))]]
    random.Random(0).shuffle(tasks)
    flags = "--context", CONTEXT, "--batch-size", 4, "--memory", arguments.memory, "--reserve", 0
    with with_traps(arguments.model) as store, serving(store, *flags, limit_bytes=arguments.memory) as client:
        with watching(client.pid, every_s=0.1) as samples, ThreadPoolExecutor(arguments.clients) as pool:
            results = list(pool.map(partial(attempt, client), tasks))
        time.sleep(1)
        status, metrics = client.call("/status")[1], client.call("/metrics")[1]
    sent, right = Counter(kind for kind, _, _ in results), Counter(kind for kind, is_right, _ in results if is_right)
    print_table(("kind", "sent", "right"), ((kind, count, right[kind]) for kind, count in sorted(sent.items())))
    fifth = max(len(results) // 5, 1)
    levels = [sorted(rss for _, _, rss in results[at : at + fifth]) for at in range(0, 5 * fifth, fifth)]
    has_failed, left = b'status="500"' in metrics, status["running"] + status["waiting"]
    print(
        "\nmedian memory in each fifth, with the workers:",
        ", ".join(f"{each[len(each) // 2] >> 20} MiB" for each in levels if each),
    )
    peak_bytes = max(status["peak_rss_bytes"], *samples)
    print(f"peak {peak_bytes >> 20} MiB of {format_size(status['budget_bytes'])}")
    print(f"{'some' if has_failed else 'no'} responses of status 500; {left} answers left running")
    sys.exit(sent != right or has_failed or left or peak_bytes > status["budget_bytes"])


if __name__ == "__main__":
    main()
