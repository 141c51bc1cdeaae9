"""The names that a model answers to."""

from collections.abc import Collection

ANY_NAME, OWN_NAME = "*", "colibri"
LATEST = ":latest"  # Ollama's clients add this to a name that has no tag.


class Catalog:
    """The server's own names, `OWN_NAME` and the aliases, are listed with its main model."""

    def __init__(self, name: str, typed_name: str, aliases: Collection[str], is_main: bool = True) -> None:
        self.name, self.is_main = name, is_main
        self._server_names = [OWN_NAME, *(alias for alias in aliases if alias != ANY_NAME)]
        self.listed = list(dict.fromkeys([name, *self._server_names])) if is_main else [name]
        short_name = name.rpartition("/")[2]
        self._own_names = {name, typed_name, short_name, short_name.removesuffix(".gguf")}
        self._takes_any = ANY_NAME in aliases

    def name_in_response(self, asked: str) -> str:
        """An alias is repeated. On resuming, Claude Code drops the reasoning of any model but the one it asked for."""
        return self.name if asked in {"", OWN_NAME, *self._own_names} else asked

    def is_called(self, name: str) -> bool:
        return not self._own_names.isdisjoint({name, name.removesuffix(LATEST)})

    def is_servers(self, name: str) -> bool:
        """Whether the name stands for whichever model can do what is asked."""
        return self._takes_any or not {name, name.removesuffix(LATEST)}.isdisjoint({"", *self._server_names})
