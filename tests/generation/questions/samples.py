STATE = {"subject": "Café down", "body": "the quick brown fox jumps over the lazy dog, and every page fails", "n": 3}
QUESTIONS = {
    "team": {
        "type": "choice",
        "instructions": "Which team?",
        "criteria": {"technical": "Bugs", "billing": None, "sales": {"sells": ["plans"]}},
    },
    "urgency": {"type": "score", "instructions": "How urgent?", "criteria": ["Can wait", {"by": "Friday"}, "Today"]},
    "outage": {"type": "noul", "instructions": "Is it down?", "criteria": {"true": "Nobody can use it"}},
}
