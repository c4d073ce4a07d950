"""Tool calls, in the format of Hermes and Qwen. A model whose template has another, or none, is told of this one."""

import json
import secrets
from typing import Any

from .parameters import Chat, Message, Refusal, Tool

OPEN, CLOSE = "<tool_call>", "</tool_call>"
_INSTRUCTION = f"""You can call these functions:
{{}}

To call one, write:
{OPEN}
{{{{"name": "its name", "arguments": {{{{"a parameter": "its value"}}}}}}}}
{CLOSE}"""


def callable_tools(given: Chat) -> list[Tool]:
    if isinstance(choice := given.tool_choice, Tool):
        tools = [each for each in given.tools if each.function.name == choice.function.name]
    else:
        tools = [] if choice == "none" else given.tools
    if not tools and choice not in ("none", "auto"):
        raise Refusal("tool_choice asks for a tool that is not among the tools.", "tool_choice")
    return tools


def template_arguments(given: Chat, template: str) -> dict[str, Any]:
    """For `apply_chat_template`."""
    tools = [each.model_dump(exclude={"function": {"strict"}}) for each in given.tools]
    if OPEN in template and "<function=" not in template:
        return {"conversation": list(map(_native, given.messages)), "tools": tools or None}
    messages = list(map(_spelled_out, given.messages))
    if tools:
        instruction = _INSTRUCTION.format("\n".join(json.dumps(each["function"]) for each in tools))
        if messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": ""})
        messages[0]["content"] = f"{messages[0]['content']}\n\n{instruction}".lstrip()
    return {"conversation": messages}


def calls_in(text: str) -> list[dict[str, Any]]:
    """Of the text from the first marker on, which the grammar has shaped. One that was cut short is left out."""
    calls, position = [], 0
    while (position := text.find("{", position)) >= 0:
        try:
            call, position = json.JSONDecoder().raw_decode(text, position)
        except ValueError:
            break
        function = {"name": call["name"], "arguments": json.dumps(call["arguments"], ensure_ascii=False)}
        calls.append({"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function})
    return calls


def _native(message: Message) -> dict[str, Any]:
    fields = message.model_dump(exclude_defaults=True, exclude={"tool_calls"}) | {"content": message.content}
    calls = [{"id": each.id, "type": "function", "function": _call(each.function)} for each in message.tool_calls]
    return fields | {"role": message.role.replace("developer", "system")} | ({"tool_calls": calls} if calls else {})


def _spelled_out(message: Message) -> dict[str, Any]:
    if message.role == "tool":
        return {"role": "user", "content": f"<tool_response>\n{message.content}\n</tool_response>"}
    calls = [f"{OPEN}\n{json.dumps(_call(each.function))}\n{CLOSE}" for each in message.tool_calls]
    fields = {key: value for key, value in _native(message).items() if key != "tool_calls"}
    return fields | {"content": "\n".join(filter(None, [message.content, *calls]))}


def _call(function: Any) -> dict[str, Any]:
    try:
        return {"name": function.name, "arguments": json.loads(function.arguments or "{}")}
    except (ValueError, RecursionError):
        raise Refusal(f"The arguments of the call of {function.name} are not JSON.", "messages") from None
