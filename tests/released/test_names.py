"""Import paths, members, signatures and flags."""

import importlib.metadata
import pkgutil

import pytest

import colibri_jax
from tests.released import surface
from tests.released.models import recorded

NAMES, MEMBERS = recorded("names"), recorded("members")
COMMANDS = sorted({command for commands in NAMES["flags"] for command in commands.split()})


def broken_calls(released: list[str], now: list[str]) -> list[str]:
    """Why a call that suits the released parameters could fail, or mean something else, with those of now."""

    def positional(parameters):
        end = next((index for index, each in enumerate(parameters) if each.startswith("*")), len(parameters))
        return [each.partition("=")[0] for each in parameters[:end]]

    def named(parameters):
        return {each.partition("=")[0]: each.partition("=")[2] for each in parameters if not each.startswith("*")}

    before, after = named(released), named(now)
    faults = [f"{name} is gone" for name in before if name not in after]
    faults += [f"{name} has another default" for name, value in before.items() if value and after.get(name) != value]
    faults += [f"{name} is new and required" for name, value in after.items() if name not in before and not value]
    if positional(now)[: len(positional(released))] != positional(released):
        faults.append("the positional parameters moved")
    if any(each.startswith("**") for each in released) and not any(each.startswith("**") for each in now):
        faults.append("it takes no further keywords")
    return faults


@pytest.mark.parametrize(
    ("now", "is_broken"),
    [
        ("a b=1 * c=2 **rest", False),
        ("a=0 b=1 d=3 c=2 * e=4 **others", False),
        ("b=1 a=0 * c=2 **rest", True),
        ("a * b=1 c=2 **rest", True),
        ("a b=5 * c=2 **rest", True),
        ("a b=1 * d=2 **rest", True),
        ("a b=1 * c=2 d **rest", True),
        ("a b=1 * c=2", True),
    ],
)
def test_a_signature_may_only_grow(now, is_broken):
    assert bool(broken_calls(["a", "b=1", "*", "c=2", "**rest"], now.split())) == is_broken


@pytest.mark.parametrize("path", NAMES["imports"])
def test_a_name_is_imported_from_its_released_path(path):
    found, (module, name) = pkgutil.resolve_name(path), path.split(":")
    assert found is not None
    if module == "colibri_jax" and name != "__version__":
        assert name in colibri_jax.__all__
    if (released := NAMES["imports"][path]) is not None:
        assert not broken_calls(released, surface.parameters_of(found))


@pytest.fixture(scope="module")
def objects(sample, tmp_path_factory):
    return surface.objects(sample, tmp_path_factory.mktemp("objects"))


@pytest.mark.parametrize("owner", MEMBERS)
def test_an_object_keeps_its_members(objects, owner):
    assert [name for name in MEMBERS[owner] if not hasattr(objects[owner], name)] == []
    for name, released in MEMBERS[owner].items():
        if released is not None:
            assert not broken_calls(released, surface.parameters_of(getattr(objects[owner], name))), name


@pytest.mark.parametrize("name", ["Model", "Completion", "Decision", "Stream", "Params", "Trace", "Report"])
def test_an_object_is_of_the_exported_class(objects, name):
    assert isinstance(objects[name], getattr(colibri_jax, name))


@pytest.mark.parametrize("kind", ["Settings", "Model", "Store", "Budget", "Prompt", "Machine", "Record"])
def test_an_error_derives_from_colibri_error(kind):
    assert issubclass(getattr(colibri_jax, f"{kind}Error"), colibri_jax.ColibriError)


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_takes_every_released_spelling_of_its_flags(command):
    """One unknown flag keeps the command from running, and must be all that it complains of."""
    flags = [flag for commands, own in NAMES["flags"].items() if command in commands.split() for flag in own]
    operands = [] if command == "models" else ["operand"]
    outcome = surface.colibri(command, *operands, *" ".join(flags).split(), "--never-a-flag")

    assert outcome.status == 2
    assert outcome.log.splitlines()[-1].endswith("unrecognized arguments: --never-a-flag")


def test_the_installed_command_tells_its_version(capsys, monkeypatch):
    (script,) = importlib.metadata.entry_points(group="console_scripts", name="colibri")
    monkeypatch.setattr("sys.argv", ["colibri", "--version"])

    assert not script.load()()
    assert colibri_jax.__version__ in capsys.readouterr().out
