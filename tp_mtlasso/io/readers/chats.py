"""Conversations in the usual formats, as lists of turns with a role and a content."""

from typing import Any

from tp_mtlasso.io.readers.tables.cells import clean_text, parse_nested

Turn = dict[str, str]

# ShareGPT's names for the roles, and others', as chat templates spell them.
_ROLES = {"human": "user", "prompter": "user", "developer": "system"} | dict.fromkeys(
    ("gpt", "chatgpt", "bot", "model", "ai", "bing", "bard"), "assistant"
)


def parse_chat(cell: Any) -> list[Turn] | None:
    """Return the turns in a cell of OpenAI's or ShareGPT's format, or None if it holds no chat.

    Turns without text, such as calls of tools, have an empty content. If the turns name no roles,
    the user and the assistant alternate.
    """
    items = parse_nested(cell)
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        return None
    turns = []
    for index, item in enumerate(items):
        role = item.get("role") or item.get("from") or ("user", "assistant")[index % 2]
        content = _join_parts(item.get("content", item.get("value")))
        turns.append({"role": _ROLES.get(role := str(role).lower(), role), "content": content})
    return turns if any(turn["content"] for turn in turns) else None


def _join_parts(content: Any) -> str:
    """Return the text of a turn's content, which may be a list of texts, images and so on."""
    parts = content if isinstance(content, list) else [content]
    texts = (part.get("text") if isinstance(part, dict) else part for part in parts)
    return clean_text("\n".join(text for text in texts if isinstance(text, str)))
