"""Prompts to token ids, and token ids to bytes and text."""

import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tokenizers import Encoding, normalizers

from colibri_jax.errors import PromptError
from colibri_jax.text import harmony
from colibri_jax.text.backend import CHARACTER_OF, leading_ids, load_backend
from colibri_jax.text.dialects import HARMONY, dialect_of
from colibri_jax.text.marks import MISTRAL_THOUGHT, THINK_TAGS, ends_of_turn, signed_thought
from colibri_jax.text.prompting.openings import with_text_opened, with_turn_opened
from colibri_jax.text.prompting.thinking import EFFORT_VARIABLES, EFFORTS, OFF, ON, close_thought, thinking_variables
from colibri_jax.text.prompting.turns import regular, trial_of
from colibri_jax.text.spec import TextSpec
from colibri_jax.text.template import LONGEST_CONTEXT, ChatTemplate
from colibri_jax.text.template_data import with_plain_calls

# Put inside the spelling of a special token, this keeps it from being matched. The normalizer, which runs after
# matching, takes it out again, so the spelling is tokenized as plain text among its neighbours.
_WEDGE = "\ufdd0\ufdef\ufdd0"  # Unicode sets these code points aside for a program's internal use
_ESCAPED_WEDGE = _WEDGE.encode("unicode_escape").decode()  # as a template's `tojson` may write it

_BYTE_OF = {char: bytes([byte]) for byte, char in CHARACTER_OF.items()}
_LONG_CHARACTERS = 256  # From here on a text is encoded as a batch of one, since only a batch lets go of the GIL.
_APART = "\x02"  # A control character, which no token joins to what follows.
_TOKENS_BEFORE_BOS = 4  # A template may write some white space first.
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Trusted(str):
    """A text in which every spelling of a special token is meant as that token."""

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        """The template's worker gets a plain text, and need not import this module."""
        return str, (str(self),)


class Tokenizer:
    def __init__(self, spec: TextSpec) -> None:
        self.stop_ids = frozenset(spec.stop_ids)
        self.template, self.named_tokens, self.sampling = spec.chat_template, spec.special_tokens, spec.sampling
        self.chat_template = ChatTemplate(self.template, spec.special_tokens) if self.template else None
        self.has_channels = dialect_of(self.template or "") == HARMONY
        self._backend = backend = load_backend(spec.tokenizer_json, "The store's tokenizer")
        unwedge = normalizers.Replace(_WEDGE, "")
        normalizer = backend.normalizer
        backend.normalizer = unwedge if normalizer is None else normalizers.Sequence([unwedge, normalizer])
        self._bos_ids = leading_ids(backend)
        self._added = backend.get_added_tokens_decoder()
        # Decoders nest in many ways; what one does is easier to ask than what it is.
        self._byte_level = self._join("a", "\u0120") == "a "
        self._byte_fallback = self._join("<0x41>") == "A"
        # Some of Mistral's templates leave the marks to the system prompt, so the vocabulary tells too.
        source, has_mistrals = self.template or "", self.token_id(MISTRAL_THOUGHT.closing) is not None
        known = signed_thought(source) or (MISTRAL_THOUGHT if has_mistrals else None)
        self.thought = known or THINK_TAGS
        self.may_open_thought = known == MISTRAL_THOUGHT or self.thought.closing in source  # Unprompted.
        self.may_think = bool(known) or self.has_channels or self.thought.opening in source

    @property
    def thought_ids(self) -> tuple[int | None, int | None]:
        """The token with which the model opens its reasoning, and the one that ends it, if a single token does."""
        opening, closing = self.thought
        return next(iter(self.specials_in(opening).values()), self.token_id(opening)), self.token_id(closing)

    def encode(self, text: str) -> list[int]:
        """A raw prompt, with one BOS if the model wants it. Special tokens may be spelled out in it."""
        return self.with_bos(self._encode(text))

    def with_bos(self, ids: list[int]) -> list[int]:
        return ids if ids[: len(self._bos_ids)] == self._bos_ids else self._bos_ids + ids

    def without_bos(self, ids: list[int]) -> list[int]:
        return self.with_bos(ids)[len(self._bos_ids) :]

    def encode_rendered(self, text: str) -> list[int]:
        """What `chat_text` gave, with BOS if the model wants it and the template has not written it."""
        ids = self._encode(text)
        has_bos = not self._bos_ids or self._bos_ids[0] in ids[:_TOKENS_BEFORE_BOS]
        return ids if has_bos else self._bos_ids + ids

    def encode_within(self, text: str) -> list[int]:
        """Text that goes on from other text, and so gets no BOS."""
        return self._encode(text)

    def encode_unspaced(self, text: str) -> list[int]:
        """As `encode_within`, without the space that SentencePiece puts at a text's start."""
        return self._encode(_APART + text)[len(self._encode(_APART)) :]

    def unframed(self, text: str) -> Encoding:
        """With no special token added. They may be spelled out in it."""
        if not isinstance(text, str):
            raise PromptError(f"A prompt must be text, not {type(text).__name__}.")
        if surrogate := re.search(r"[\ud800-\udfff]", text):
            raise PromptError(f"The prompt is not valid Unicode: it holds {surrogate[0]!a}. Convert it to UTF-8.")
        if len(text) < _LONG_CHARACTERS:
            return self._backend.encode(text, add_special_tokens=False)
        return self._backend.encode_batch_fast([text], add_special_tokens=False)[0]

    def framed(self, first: Encoding, second: Encoding | None = None) -> Encoding:
        """With the special tokens that an encoder expects around a text or a pair, and with their types."""
        return self._backend.post_process(first, second)

    def frame_length(self, is_pair: bool) -> int:
        return self._backend.num_special_tokens_to_add(is_pair)

    def encode_chat(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        return self.encode_rendered(self.chat_text(messages))

    def chat_text(
        self,
        messages: Sequence[Mapping[str, Any]],
        variables: Mapping[str, Any] | None = None,
        opening: str = "",
        context: int = LONGEST_CONTEXT,
        thinking: str | None = None,
    ) -> str:
        """A conversation, up to where the answer begins, and the answer's `opening`. For `encode_rendered`.

        Only the template can write BOS or another special token. `variables` go to it, such as `tools`. Its
        memory is limited to what a prompt of `context` tokens needs.
        """
        check_chat(messages)
        if not self.chat_template:
            raise PromptError(
                "This model has no chat template. Give it one with --chat-template (chat_template=), or pass --raw "
                "(raw=True) to have it continue plain text."
            )
        if opening.lstrip().startswith(self.thought.opening) and thinking in (None, OFF):
            thinking = ON
        switches = thinking_variables(self.chat_template, thinking) if thinking else {}
        is_overruled = bool(switches.keys() & (variables or {}).keys())
        variables = {**switches, **(variables or {})}
        turns = regular(self.chat_template, self.as_text(with_plain_calls(messages)), bool(variables.get("tools")))
        text = self.chat_template.render(list(map(self._for_template, turns)), self.as_text(variables), context)
        text = text.replace(_ESCAPED_WEDGE, _WEDGE)
        if variables.get("add_generation_prompt", True):
            text = with_turn_opened(text)
        if opening:
            return self._continued(text, opening)
        return close_thought(text, self.thought) if thinking == OFF and not is_overruled else text

    def obeys(self, thinking: str) -> bool:
        """Whether asking for this has an effect, or the model is that way already."""
        if not self.chat_template:
            return False
        if thinking in EFFORTS:
            return any(map(self.template_reads, EFFORT_VARIABLES))
        if thinking == ON:
            return self.may_think or bool(thinking_variables(self.chat_template, ON))
        if not self.may_think or thinking_variables(self.chat_template, OFF):
            return not self.has_channels  # gpt-oss then reasons little, but it does.
        return self.thought.is_opened_by(trial_of(self.chat_template, "user"))

    def adopt_template_ends(self) -> None:
        """For a template that is not the model's own: answers end where its turns do."""
        spelled = {token.content: key for key, token in self._added.items() if token.content in (self.template or "")}
        self.stop_ids |= {spelled[end] for end in ends_of_turn((), spelled, add_usual=True)}

    def template_reads(self, variable: str) -> bool:
        return self.chat_template is not None and variable in self.chat_template.variables

    def close(self) -> None:
        if self.chat_template:
            self.chat_template.close()

    def as_text(self, value: Any) -> Any:
        """Escape a text, or the texts in a JSON value, so that no spelling in it is encoded as a special token."""
        if isinstance(value, str):
            return value if isinstance(value, Trusted) else self._special_start.sub(rf"\g<0>{_WEDGE}", value)
        if isinstance(value, Mapping):
            return {self.as_text(key): self.as_text(item) for key, item in value.items()}
        return list(map(self.as_text, value)) if isinstance(value, list | tuple) else value

    def special_id(self, spelling: str) -> int | None:
        return next((key for key, added in self._added.items() if added.special and added.content == spelling), None)

    def specials_in(self, text: str) -> dict[str, int]:
        """The special tokens that a text spells out."""
        return {spelling: token for token in self._encode(text) if (spelling := self.special_spelling(token))}

    def token_id(self, spelling: str) -> int | None:
        return self._backend.token_to_id(spelling)

    def special_spelling(self, token_id: int) -> str:
        return added.content if (added := self._added.get(token_id)) and added.special else ""

    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids` without special tokens. Bytes that are not UTF-8 become U+FFFD."""
        shown = (token_id for token_id in ids if self.is_text(token_id))
        data = b"".join(self.token_bytes(token_id, first=at == 0) for at, token_id in enumerate(shown))
        return data.decode(errors="replace")

    def spell(self, ids: Sequence[int]) -> str:
        """The text of `ids`, with special tokens spelled out."""
        return b"".join(self.pieces(ids)).decode(errors="replace")

    def pieces(self, ids: Sequence[int], shows_bos: bool = True) -> list[bytes]:
        """The bytes that each token adds to `spell(ids)`. Without `shows_bos`, a leading BOS adds none."""
        starts_with_bos = list(ids[: len(self._bos_ids)]) == self._bos_ids
        hidden_count = len(self._bos_ids) if starts_with_bos and not shows_bos else 0
        pieces = [b""] * hidden_count
        for position in range(hidden_count, len(ids)):
            if special := self.special_spelling(ids[position]):
                pieces.append(special.encode())
            else:
                follows_text = position > 0 and self.is_text(ids[position - 1])
                pieces.append(self.token_bytes(ids[position], first=not follows_text))
        return pieces

    def is_text(self, token_id: int) -> bool:
        """False for a special token, and for an id that only pads the model's output matrix."""
        return self._spelling(token_id) is not None

    def token_bytes(self, token_id: int, *, first: bool = False) -> bytes:
        """What a token adds to a text. As the `first` of one it loses the space that SentencePiece put before it."""
        token = self._spelling(token_id)
        if token is None:
            return b""
        if self._byte_level:
            if token_id in self._added or not _BYTE_OF.keys() >= set(token):
                return token.encode()
            return b"".join(_BYTE_OF[char] for char in token)
        if self._byte_fallback and (match := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(match[1])
        # Decoding it after a dummy token keeps its leading space.
        return (self._join(token) if first else self._join("a", token)[1:]).encode()

    def _for_template(self, message: Mapping[str, Any]) -> Mapping[str, Any]:
        """Most templates take a past answer's reasoning as `reasoning_content`. Mistral's take it between marks."""
        if self.has_channels:
            return harmony.for_template(message)
        if self.thought == MISTRAL_THOUGHT and (reasoning := message.get("reasoning_content")):
            marked = self.thought.opening + reasoning + self.thought.closing + message["content"]
            return {key: value for key, value in message.items() if key != "reasoning_content"} | {"content": marked}
        if self.thought not in (THINK_TAGS, MISTRAL_THOUGHT) and message["role"] == "assistant":
            # An answer may come back as one text. Its marks are escaped by now, so the template would not find them.
            opening, closing = map(self.as_text, self.thought)
            reasoning, has_reasoning, content = message["content"].partition(closing)
            if has_reasoning and not message.get("reasoning_content"):
                reasoning = reasoning.lstrip().removeprefix(opening).strip()
                return {**message, "reasoning_content": reasoning, "content": content.lstrip()}
        return message

    def _continued(self, prompt: str, opening: str) -> str:
        """An opening is the start of the answer, unless it begins with the mark of reasoning."""
        thought, has_reasoning = self.thought, opening.lstrip().startswith(self.thought.opening)
        if not has_reasoning:
            prompt = prompt + harmony.FINAL if self.has_channels else with_text_opened(self._past_thought(prompt))
            return prompt + self.as_text(opening)
        reasoning, closing, answer = opening.lstrip().removeprefix(thought.opening).partition(thought.closing)
        reasoning, answer = self.as_text(reasoning), self.as_text(answer)
        if self.has_channels:
            ending = closing and harmony.END + harmony.ANSWER + harmony.FINAL
            return prompt + harmony.ANALYSIS + reasoning.strip() + ending + answer.lstrip()
        start = reasoning.lstrip() if thought.is_opened_by(prompt) else thought.opening + reasoning
        return with_text_opened(prompt + start + closing) + answer

    def _past_thought(self, prompt: str) -> str:
        """A model that opens its reasoning by itself is given the empty one that its template has for none."""
        assert self.chat_template
        thought = self.thought
        if thought.is_opened_by(prompt) or thought.is_closed_by(prompt) or not self.may_open_thought:
            return close_thought(prompt, thought)
        without = trial_of(self.chat_template, "user", **thinking_variables(self.chat_template, OFF))
        before, opening, rest = without.rpartition(thought.opening)
        if not opening or rest.strip() != thought.closing:
            return prompt
        return prompt.rstrip() + before[len(before.rstrip()) :] + opening + rest

    def _spelling(self, token_id: int) -> str | None:
        if added := self._added.get(token_id):
            return None if added.special else added.content
        return self._backend.id_to_token(token_id) if 0 <= token_id < 1 << 32 else None

    def _join(self, *tokens: str) -> str:
        decoder = self._backend.decoder
        return " ".join(tokens) if decoder is None else decoder.decode(list(tokens))

    def _encode(self, text: str) -> list[int]:
        return self.unframed(text).ids

    @functools.cached_property
    def _special_start(self) -> re.Pattern[str]:
        """Matches the first character of each special token's spelling, even where spellings overlap."""
        spellings = [token.content for token in self._added.values() if token.special]
        return re.compile("|".join(f"{re.escape(text[0])}(?={re.escape(text[1:])})" for text in spellings) or "(?!)")


def check_chat(messages: Sequence[Mapping[str, Any]]) -> None:
    example = '{"role": "user", "content": "Hello"}'
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise PromptError(f"A chat must be a list of one or more messages like {example}.")
    for number, message in enumerate(messages, 1):
        if not isinstance(message, Mapping) or not message.get("role") or "content" not in message:
            raise PromptError(f"Message {number} needs a role and a content, like {example}.")
        for key, value in message.items():
            if not isinstance(value, str) and key != "tool_calls":
                raise PromptError(f"The {key} of message {number} must be text, not {type(value).__name__}.")
