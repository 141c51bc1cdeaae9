"""`colibri`, with a model that says what a file tells it to. All else is real: its passes, its cache, its grammars."""

import os
from pathlib import Path

from colibri_jax.cli.main import main
from colibri_jax.generation.answer import Answer
from colibri_jax.generation.sampling import Sampler


def follow_script():
    begin, pick = Answer.__init__, Sampler.pick

    def scripted_begin(self, prompts, *arguments):
        begin(self, prompts, *arguments)
        text = Path(os.environ["SCRIPT"]).read_bytes().decode()
        self._sampler.script = iter([*prompts.tokenizer.encode_within(text), min(prompts.tokenizer.stop_ids)])

    def scripted_pick(self, logits):
        """If a grammar forbids the script's token, the model's own choice comes in its place."""
        if (token := next(self.script, None)) is not None:
            logits = logits.copy()
            logits[token] += 1000
        return pick(self, logits)

    Answer.__init__, Sampler.pick = scripted_begin, scripted_pick


if __name__ == "__main__":
    follow_script()
    raise SystemExit(main())
