"""`colibri run`: answer one prompt, or make one picture."""

import argparse
import json
import logging

from colibri_jax.api.loading import follow_lead, open_model
from colibri_jax.api.model import runtime_of
from colibri_jax.cli.flags import add_fields, add_model_flags, configuration_of, given
from colibri_jax.cli.paint import paint, target_of
from colibri_jax.cli.progress import ProgressDisplay
from colibri_jax.cli.prompt_flags import add_image_flag, add_prompt_flags, prompt_of, reads_input
from colibri_jax.cli.standard_input import IgnoredInput
from colibri_jax.errors import SettingsError
from colibri_jax.generation.answer import Completion
from colibri_jax.generation.painting.options import PaintingOptions
from colibri_jax.generation.sampling import Sampling
from colibri_jax.models.abilities import Ability, abilities_of
from colibri_jax.models.family import ModelConfig
from colibri_jax.notation.sizes import format_size
from colibri_jax.pictures.picture import pictures_of
from colibri_jax.settings.fields import parse_fields

log = logging.getLogger(__name__)


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_prompt_flags(parser)
    add_image_flag(parser, "A picture that goes with the prompt, or for an image model, one to edit.")
    parser.add_argument("--out", metavar="FILE", help="Where an image model's picture goes: a PNG, JPEG or WebP.")
    add_fields(parser, Sampling, "sampling")
    add_fields(parser, PaintingOptions, "image models")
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
    pictures, painting = pictures_of(arguments.image), given(arguments, PaintingOptions)
    painting_options = PaintingOptions(**parse_fields(PaintingOptions, painting))
    if pictures and arguments.raw:
        raise SettingsError("--image needs the chat template, which --raw leaves out. Drop --raw.")

    def needs(config: ModelConfig) -> Ability:
        if "generate_images" not in abilities_of(config):
            return "generate_images" if arguments.out or painting.keys() - {"seed"} else "generate"
        from colibri_jax.generation.painting.request import require_paintable

        target_of(arguments.out)
        if others := [*(options.keys() - {"seed"}), *filter(vars(arguments).get, ("system", "raw"))]:
            raise SettingsError(f"An image model takes no --{min(others).replace('_', '-')}. Leave it out.")
        require_paintable(prompt, pictures, painting_options)
        return "generate_images"

    with ProgressDisplay() as progress, open_model(configuration, progress, whole_process=True, needs=needs) as model:
        ignored_input.check()
        if model.plan.image:
            paint(model, str(prompt), pictures, painting, arguments)
            return
        stream = model.stream(prompt, raw=arguments.raw, images=pictures, **options)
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
