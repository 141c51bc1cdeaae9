"""`colibri serve`: OpenAI's, Anthropic's and Ollama's APIs, and a page."""

import argparse

from colibri_jax.api.loading import follow_lead
from colibri_jax.cli.flags import add_fields, add_model_flags, configuration_of, given
from colibri_jax.cli.progress import ProgressDisplay
from colibri_jax.generation.sampling import Sampling
from colibri_jax.serve.server import serve
from colibri_jax.settings.schema import Serving


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_fields(parser, Serving, "server")
    add_fields(parser, Sampling, "sampling, where a request says nothing (the temperature is then 1, as in the APIs)")
    add_model_flags(parser)


def main(arguments: argparse.Namespace) -> None:
    configuration, defaults = configuration_of(arguments, serves=True), given(arguments, Sampling)
    Sampling.parse(defaults)
    configuration.model  # noqa: B018 (Refused before the port is opened.)
    with ProgressDisplay() as progress:
        if configuration.settings.host_index:
            follow_lead(configuration, progress)
        else:
            serve(configuration, defaults, progress)
