"""The messages and tools of Anthropic's API."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

from msgspec import Struct

from colibri_jax.api.chats.chat import Tool, ToolName, Transcript, call_json, without_billing_header
from colibri_jax.pictures.picture import Picture
from colibri_jax.pictures.tokens import illustrated

_THINKING = "thinking", "redacted_thinking"
_NO_WORDS = "container_upload", "fallback", "mcp_tool_listing"

_TEXT, _WHOLE = {"type": "string"}, {"type": "integer"}
# Tools that the client runs, and whose schemas Anthropic's models know by heart. Their types end in a date.
_BUILT_IN = {
    "bash": ("Run a command in a shell that keeps its state.", {"command": _TEXT, "restart": {"type": "boolean"}}, []),
    "text_editor": (
        "Show a file or folder (view), write a file (create), swap old_str for new_str (str_replace), or add "
        "insert_text after the line insert_line (insert).",
        {
            "command": {"type": "string", "enum": ["view", "create", "str_replace", "insert"]},
            **dict.fromkeys(["path", "file_text", "old_str", "new_str", "insert_text"], _TEXT),
            "insert_line": _WHOLE,
            "view_range": {"type": "array", "items": _WHOLE},
        },
        ["command", "path"],
    ),
}


class WireTool(Struct):
    name: ToolName | None = None
    type: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None

    def as_tool(self, may_defer: bool) -> Tool | None:
        """None for a tool that a provider would run."""
        if self.name and self.type in (None, "custom"):
            is_deferred = may_defer and bool(self.defer_loading)
            return Tool(self.name, self.description, self.input_schema, bool(self.strict), is_deferred=is_deferred)
        if self.name and (known := _BUILT_IN.get((self.type or "").rpartition("_")[0])):
            description, properties, required = known
            return Tool(self.name, description, {"type": "object", "properties": properties, "required": required})
        return None


class _Source(Struct):
    type: str = ""
    data: str = ""
    url: str = ""
    content: "str | list[Block]" = ""


class _ToolChange(Struct):
    name: str = ""
    definition: WireTool | None = None


class Block(Struct):
    type: str
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: str | dict[str, Any] = {}
    tool_use_id: str = ""
    content: "str | list[Block] | dict[str, Any] | None" = None
    is_error: bool | None = None
    tool_name: str = ""
    tool: _ToolChange | None = None
    title: str | None = None
    source: str | _Source | None = None


class _TurnOptions(Struct):
    effort: str | None = None


class Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Block] = ""
    output_config: _TurnOptions | None = None
    clear_at: str | None = None

    @property
    def blocks(self) -> list[Block]:
        return [Block("text", self.content)] if isinstance(self.content, str) else self.content


class Reader:
    """Writes messages into a transcript. `tools` are what a `tool_reference` may name."""

    def __init__(self, tools: Mapping[str, Tool], transcript: Transcript) -> None:
        self.transcript, self.tools = transcript, dict(tools)
        self.removed: set[str] = set()
        self._announced: set[str] = set()

    def system(self, content: str | Sequence[Block]) -> None:
        if text := without_billing_header(self._text(content)):
            self.transcript.add("system", text)

    def message(self, message: Message) -> None:
        """Chat templates take each tool result as a separate message, so one message may become several."""
        blocks = message.blocks
        if message.role == "system":
            self.system(blocks)
            return
        results = [block for block in blocks if block.type == "tool_result"]
        for result in results:
            text = self._text(result.content, before="Error: " if result.is_error else "")
            self.transcript.add("tool", text, call_id=result.tool_use_id)
        text = self._text([block for block in blocks if block.type not in ("tool_result", "tool_use", *_THINKING)])
        calls = [call_json(block.id, block.name, block.input) for block in blocks if block.type == "tool_use"]
        thinking = "\n".join(block.thinking for block in blocks if block.type == "thinking")
        if text or calls or not results:
            self.transcript.add(message.role, text, thinking, calls)

    def _text(self, content: str | Sequence[Block] | Mapping[str, Any] | None, before: str = "") -> str:
        if isinstance(content, Mapping):
            return before + self.transcript.unread(str(content.get("type")))
        return illustrated([content] if isinstance(content, str) else self._parts(content or ()), before)

    def _parts(self, blocks: Sequence[Block]) -> Iterator[str | Picture]:
        for block in blocks:
            source = block.source
            if block.type == "text":
                yield block.text
            elif block.type == "image":
                data = (source.data or source.url or None) if isinstance(source, _Source) else source
                yield self.transcript.picture(block.type, data)
            elif block.type == "tool_reference":
                yield self._announcement(block.tool_name)
            elif block.type in ("tool_addition", "tool_removal") and block.tool:
                yield self._change(block.tool, is_added=block.type == "tool_addition")
            elif block.type == "document" and isinstance(source, _Source) and source.type in ("text", "content"):
                yield illustrated(filter(None, (block.title, source.data or self._text(source.content))))
            elif block.type in ("search_result", "compaction"):
                yield illustrated(
                    filter(None, (block.title, source if isinstance(source, str) else "", self._text(block.content)))
                )
            elif block.type not in _NO_WORDS:
                yield self.transcript.unread(block.type)

    def _announcement(self, name: str) -> str:
        tool = self.tools.get(name)
        if not (tool and tool.is_deferred) or name in self._announced:
            return f"The tool {name} can now be called."
        self._announced.add(name)
        return tool.announcement()

    def _change(self, change: _ToolChange, is_added: bool) -> str:
        name = change.name
        if change.definition and (tool := change.definition.as_tool(may_defer=False)):
            name, self.tools[tool.name] = tool.name, dataclasses.replace(tool, is_deferred=True)
            self._announced.discard(name)
        if is_added:
            self.removed.discard(name)
            return self._announcement(name)
        self.removed.add(name)
        return f"The tool {name} can no longer be called."
