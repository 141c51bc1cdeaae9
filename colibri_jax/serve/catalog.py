"""The names that the model answers to."""

from collections.abc import Collection

from colibri_jax.serve.failures import ApiError

ANY_NAME, OWN_NAME = "*", "colibri"
LATEST = ":latest"  # Ollama's clients add this to a name that has no tag.


class Catalog:
    def __init__(self, name: str, typed_name: str, aliases: Collection[str]) -> None:
        self.name = name
        self.listed = list(dict.fromkeys([name, OWN_NAME, *(alias for alias in aliases if alias != ANY_NAME)]))
        short_name = name.rpartition("/")[2]
        self._own_names = {"", name, OWN_NAME, typed_name, short_name, short_name.removesuffix(".gguf")}
        self._takes_any = ANY_NAME in aliases

    def name_in_response(self, asked: str) -> str:
        """An alias is repeated. On resuming, Claude Code drops the reasoning of any model but the one it asked for."""
        return self.name if asked in self._own_names else asked

    def require(self, name: str) -> None:
        if not (self._takes_any or {name, name.removesuffix(LATEST)} & {*self._own_names, *self.listed}):
            raise ApiError(
                f"There is no model {name!r:.80} here. This server has {self.name}, also called {OWN_NAME}. "
                "Start it with --alias NAME, or with --alias '*' to answer to any name.",
                "model",
                404,
                "model_not_found",
            )
