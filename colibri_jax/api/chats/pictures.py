"""Pictures in the messages of `Model.generate`."""

from collections.abc import Mapping, Sequence
from typing import Any

from colibri_jax.errors import PromptError
from colibri_jax.generation.prompts import Prompt, is_chat
from colibri_jax.pictures.picture import Picture, picture_of, pictures_of
from colibri_jax.pictures.tokens import illustrated

_TEXT_PARTS = "text", "input_text", "output_text"
_PICTURE_PARTS = "image", "image_url", "input_image"


def with_pictures(prompt: Prompt, images: Any, raw: bool) -> Prompt:
    """Messages whose contents are texts. The `images` go before the text, or before the user's last message."""
    pictures = pictures_of(images)
    if pictures and (raw or not (isinstance(prompt, str) or is_chat(prompt))):
        raise PromptError("images need the chat template, which a raw prompt and token ids skip. Pass a text.")
    if isinstance(prompt, str):
        return [{"role": "user", "content": illustrated([*pictures, prompt])}] if pictures else prompt
    if not is_chat(prompt):
        return prompt
    messages: Sequence[Any] = prompt
    asked = [index for index, each in enumerate(messages) if isinstance(each, Mapping) and each.get("role") == "user"]
    if pictures and not asked:
        raise PromptError("images go with the user's last message, and there is none.")
    return [_joined(each, index + 1, pictures if [index] == asked[-1:] else []) for index, each in enumerate(messages)]


def _joined(message: Any, number: int, more: Sequence[Picture]) -> Any:
    if not isinstance(message, Mapping):
        return message
    content = message.get("content")
    if not (more or "images" in message or isinstance(content, list)):
        return message
    given = content if isinstance(content, list) else [{"type": "text", "text": content or ""}]
    parts = [*more, *pictures_of(message.get("images")), *(_part(each, number) for each in given)]
    return {key: value for key, value in message.items() if key != "images"} | {"content": illustrated(parts)}


def _part(part: Any, number: int) -> str | Picture:
    """As OpenAI's clients or transformers write it."""
    kind = part.get("type") if isinstance(part, Mapping) else None
    if kind in _TEXT_PARTS and isinstance(text := part.get("text"), str):
        return text
    if kind in _PICTURE_PARTS:
        value = next((part[key] for key in ("image", "image_url", "url", "path") if part.get(key) is not None), None)
        return picture_of(value.get("url") if isinstance(value, Mapping) else value, f"A picture in message {number}")
    raise PromptError(
        f'The content of message {number} must be text, or a list of parts like {{"type": "text", "text": "Hi"}} and '
        '{"type": "image", "image": "photo.jpg"}.'
    )
