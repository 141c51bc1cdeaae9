"""`colibri run`: answer one prompt."""

import argparse
import json
import logging
import sys

from colibri_jax.api.loading import follow_lead, open_model
from colibri_jax.api.model import runtime_of
from colibri_jax.cli.flags import add_fields, add_model_flags, configuration_of, given
from colibri_jax.cli.progress import ProgressDisplay
from colibri_jax.errors import PromptError
from colibri_jax.generation.answer import Completion
from colibri_jax.generation.sampling import Sampling
from colibri_jax.notation.sizes import MIB, format_size

log = logging.getLogger(__name__)

MAX_INPUT_BYTES = 16 * MIB


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_prompt_flags(parser, required=False)  # Of several hosts, only the first needs one.
    add_fields(parser, Sampling, "sampling")
    add_model_flags(parser)


def add_prompt_flags(parser: argparse.ArgumentParser, required: bool = True) -> None:
    parser.add_argument(
        "--prompt", required=required, metavar="TEXT", help="The text to answer; - reads standard input."
    )
    parser.add_argument("--raw", action="store_true", help="Continue the text as it is, without the chat template.")
    parser.add_argument("--json", action="store_true", help="Print one JSON object with the answer and its figures.")


def prompt_of(arguments: argparse.Namespace) -> str:
    if not (prompt := _read_input() if arguments.prompt == "-" else arguments.prompt):
        raise PromptError(f"The prompt is {'missing' if prompt is None else 'empty'}. Give --prompt some text.")
    return prompt


def main(arguments: argparse.Namespace) -> None:
    configuration, options = configuration_of(arguments), given(arguments, Sampling)
    if configuration.settings.host_index:
        with ProgressDisplay() as progress:
            follow_lead(configuration, progress)
        return
    sampling, prompt = Sampling.parse(options), prompt_of(arguments)
    with ProgressDisplay() as progress, open_model(configuration, progress, whole_process=True) as model:
        stream = model.stream(prompt, raw=arguments.raw, **options)
        for piece in stream:
            runtime_of(model).fill_cache()  # Not before the prompt, which would evict blocks and read them again.
            if not arguments.json:
                print(piece, end="", flush=True)
    assert stream.completion
    print(json.dumps(stream.completion.to_json()) if arguments.json else "", flush=True)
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


def _read_input() -> str:
    if len(data := sys.stdin.buffer.read(MAX_INPUT_BYTES + 1)) > MAX_INPUT_BYTES:
        raise PromptError(f"Standard input has more than {format_size(MAX_INPUT_BYTES)}, the limit for a prompt.")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise PromptError(
            f"Standard input is not UTF-8 text (byte {error.start}). Save the prompt as UTF-8."
        ) from error
