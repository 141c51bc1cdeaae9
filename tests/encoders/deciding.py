"""What the tests of decision models ask, and how they look at the answers."""

import numpy as np

from colibri_jax.api.model import runtime_of
from colibri_jax.generation.questions.answers import probabilities_of
from colibri_jax.generation.questions.question import parse_questions
from colibri_jax.generation.questions.sheets import layout_named

TICKET = "I was charged twice for my order and I want a refund today"
STATES = [
    TICKET,
    "",
    "Größe: ΟΔΟΣ, cafe\u0301 日本 🙂\r\n\tlog-in at https://a.example/X?y=1,  Ann.Lee@mail.example or @ann_1!",
    {"ticket": {"text": "Die App stürzt ab", "tags": ["app", None, 1.5, True]}},
    [{"role": "user", "content": "The app crashes"}, {"role": "agent", "content": "When?"}],
]
QUESTIONS = {
    "team": {
        "type": "choice",
        "instructions": "Which team should take this ticket?",
        "criteria": {"billing": "money", "support": None, "Vertrieb ü": {"sells": ["日本", 0]}, "other": ""},
    },
    "urgency": {"type": "score", "instructions": {"ask": "How urgent, é?"}, "criteria": ["low", ["medium"], "high"]},
    "angry": {"type": "noul", "instructions": "Is the customer angry?"},
    "refund": {"type": "noul", "instructions": "A refund?", "criteria": {"true": "wants money", "false": False}},
}


def shares(answers):
    """The probabilities of all labels of all questions, in one row."""
    return np.array([share for answer in answers.values() for share in probabilities_of(answer).values()])


def decided(model, state, questions=QUESTIONS, **options):
    return shares(model.decide(state, questions=questions, **options).answers)


def sheet_of(model, state, questions=QUESTIONS, truncate=False):
    runtime = runtime_of(model)
    config = runtime.store.outline.config
    return layout_named(config.decider)(runtime.prompts, config, state, parse_questions(questions), truncate)


def specials_in(model, text):
    return list(filter(None, map(runtime_of(model).prompts.text_tokenizer.special_spelling, text.tokens)))
