"""`colibri run`: answer one prompt."""

import argparse
import json
import logging

from colibri_jax.api.loading import follow_lead, open_model
from colibri_jax.api.model import runtime_of
from colibri_jax.cli.flags import add_fields, add_model_flags, configuration_of, given
from colibri_jax.cli.progress import ProgressDisplay
from colibri_jax.cli.prompt_flags import add_prompt_flags, prompt_of, reads_input
from colibri_jax.cli.standard_input import IgnoredInput
from colibri_jax.generation.answer import Completion
from colibri_jax.generation.sampling import Sampling
from colibri_jax.notation.sizes import format_size

log = logging.getLogger(__name__)


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_prompt_flags(parser)
    add_fields(parser, Sampling, "sampling")
    add_model_flags(parser)


def main(arguments: argparse.Namespace) -> None:
    configuration, options = configuration_of(arguments), given(arguments, Sampling)
    if configuration.settings.host_index:
        with ProgressDisplay() as progress:
            follow_lead(configuration, progress)
        return
    sampling, prompt = Sampling.parse(options), prompt_of(arguments)
    ignored_input = IgnoredInput(reads_input(arguments))
    ignored_input.check()
    with (
        ProgressDisplay() as progress,
        open_model(configuration, progress, whole_process=True, needs="generate") as model,
    ):
        ignored_input.check()
        stream = model.stream(prompt, raw=arguments.raw, **options)
        for piece in stream:
            runtime_of(model).fill_cache()  # Not before the prompt, which would evict blocks and read them again.
            if not arguments.json:
                print(piece, end="", flush=True)
    assert stream.completion
    print(json.dumps(stream.completion.to_json()) if arguments.json else "", flush=True)
    ignored_input.check()
    report(stream.completion, sampling)


def report(completion: Completion, sampling: Sampling) -> None:
    if completion.finish_reason == "length" and len(completion.token_ids) != sampling.max_tokens:
        log.warning("The answer stopped at the end of the context. Raise --context for a longer one.")
    log.info(
        "%d prompt tokens at %.1f tok/s, %d generated at %.1f tok/s; hit rate %.0f%%, %s read, peak memory %s",
        completion.prompt_tokens - completion.cached_tokens,
        completion.prefill_tok_s or 0,
        len(completion.token_ids),
        completion.decode_tok_s or 0,
        100 * completion.hit_rate,
        format_size(completion.disk_read_bytes),
        format_size(completion.peak_rss_bytes),
    )
