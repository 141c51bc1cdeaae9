"""`colibri trace`: what a trace says, how a second differs, and what other policies would have made of it."""

import argparse
import json

from colibri_jax.errors import SettingsError
from colibri_jax.lab.traces.trace import read_trace


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "%(prog)s FILE [LATER_FILE] [--json]\n       %(prog)s replay FILE [--size X] [--policy X] [--plot FILE]"
    )
    parser.add_argument("words", nargs="+", metavar="FILE", help="What --trace wrote.")
    parser.add_argument("--json", action="store_true", help="Print JSON.")
    parser.add_argument("--quiet", action="store_true", help="Log warnings only.")
    replay, many = parser.add_argument_group("replay").add_argument, "May be given several times."
    replay("--size", action="append", default=[], metavar="X", help=f"A cache size, such as 2G or 25%%. {many}")
    replay("--policy", action="append", default=[], metavar="X", help=f"One of your own, as module:Class. {many}")
    replay("--plot", metavar="FILE", help="Save hit rate against memory as .svg, .png or .pdf.")


def main(arguments: argparse.Namespace) -> None:
    match arguments.words:
        case ["replay", path]:
            replay = read_trace(path).replay(arguments.policy, arguments.size)
            print(json.dumps(list(replay)) if arguments.json else replay)
            if arguments.plot:
                replay.plot(arguments.plot)
        case ["replay", *_]:
            raise SettingsError("Give one trace to replay: colibri trace replay FILE.")
        case _ if arguments.size or arguments.policy or arguments.plot:
            raise SettingsError("--size, --policy and --plot belong to `colibri trace replay FILE`.")
        case [path]:
            trace = read_trace(path)
            print(json.dumps(trace.to_json()) if arguments.json else trace)
        case [first, second]:
            earlier, later = read_trace(first), read_trace(second)
            worse = earlier.compare(later)
            if arguments.json:
                print(json.dumps({"earlier": earlier.to_json(), "later": later.to_json(), "worse": list(worse)}))
            else:
                for name, trace in ("earlier", earlier), ("later", later):
                    print(f"{name}: {trace.verdict}. {trace.reason}")
                print(f"\n{worse or 'No layer got worse.'}")
        case _:
            raise SettingsError(f"Give one trace, or two to compare, and not {len(arguments.words)}.")
