"""From a distribution over each question's labels to the answers that users get."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np

from colibri_jax.generation.questions.question import Question
from colibri_jax.generation.questions.sheets import Distribution
from colibri_jax.notation.tables import data_frame


@dataclass(frozen=True)
class Answers:
    """To typed questions. `answers` has one for each id, as `/v1/systemone` gives it."""

    answers: dict[str, dict[str, Any]]
    usage: dict[str, int]  # input_tokens, the cached_tokens among them, and output_tokens, which is 0.
    truncated: bool  # Whether a part of the state, or of a question, was left out.
    total_s: float
    disk_read_bytes: int
    hit_rate: float
    prefer_cached: float = 0.0  # As in a `Completion`.

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def to_pandas(self) -> Any:
        """A row for each label of each question."""
        return data_frame(
            [
                {"question": name, "type": answer["type"], "label": label, "probability": probability}
                | {"answer": answer[answer["type"]], "confidence": answer.get("confidence")}
                for name, answer in self.answers.items()
                for label, probability in probabilities_of(answer).items()
            ]
        )


def answer_to(question: Question, distribution: Distribution) -> dict[str, Any]:
    shares = np.asarray(distribution, np.float64)
    probabilities = dict(zip(question.labels, shares.tolist(), strict=True))
    if question.type == "noul":
        return {"type": "noul", "noul": probabilities["true"]}
    if question.type == "choice":
        choice, confidence = question.labels[shares.argmax()], _choice_confidence(shares)
        return {"type": "choice", "choice": choice, "probabilities": probabilities, "confidence": confidence}
    return {
        "type": "score",
        "score": float(shares @ np.arange(len(shares))),
        "legend": dict(zip(question.labels, question.descriptions, strict=True)),
        "probabilities": probabilities,
        "confidence": _score_confidence(shares),
    }


def probabilities_of(answer: dict[str, Any]) -> dict[str, float]:
    """By label, for an answer of any type."""
    if answer["type"] == "noul":
        return {"false": 1 - answer["noul"], "true": answer["noul"]}
    return dict(answer["probabilities"])


def _choice_confidence(shares: Distribution) -> float:
    """How far the likeliest is from an even share to certainty."""
    count = len(shares)
    return float(np.clip((count * shares.max() - 1) / (count - 1), 0, 1)) if count > 1 else 1.0


def _score_confidence(shares: Distribution) -> float:
    """1 less the mean distance from the likeliest level, as a part of an even spread's from its middle."""
    levels = np.arange(len(shares))
    spread, even_spread = shares @ np.abs(levels - shares.argmax()), np.abs(levels - levels.mean()).mean()
    return float(np.clip(1 - spread / even_spread, 0, 1)) if len(shares) > 1 else 1.0
