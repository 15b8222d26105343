"""An assistant's turn as the model would write it: after the very text that generation is given.

A template may write a finished turn otherwise. R1's opens <think> in its prompt and drops the reasoning from a turn,
and Mistral's moves the system message to whichever user's message comes last.
"""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from rlmega.data.chat import MARK, THINK_TAIL, ChatTemplate, Variables, left_out_error
from rlmega.data.messages import REASONING_KEYS, Message, is_blank
from rlmega.errors import InputError

_OPEN = "<think>"
_CLOSE = "</think>"
_EMPTY_REASONING = re.compile(r"\A\s*(<think>\s*)?</think>\s*")
_TAIL_CHARACTERS = 64
_END_MARK = MARK[::-1]


class Turn(NamedTuple):
    prompt: str
    text: str  # through whatever the template ends a turn with


def ask(template: ChatTemplate, messages: Sequence[Message], variables: Variables) -> str:
    """The text that the model goes on from. If the last message is the assistant's, that holds its opening words."""
    template.check_row(messages, variables)
    last = messages[-1]
    if last["role"] != "assistant":
        check_context(template, messages, [len(messages)], variables)
        return template.render(messages, variables, add_generation_prompt=True)
    words = last.get("content", "")
    reasoning = _reasoning(last)
    thinks = reasoning or _OPEN in words or _CLOSE in words
    if not thinks and not is_blank(words) and not template.left_out(messages, variables):
        return template.render(messages, variables, continue_final_message=True)

    check_context(template, messages, [len(messages) - 1], variables)
    if is_blank(words) and not reasoning:
        return template.render(messages[:-1], variables, add_generation_prompt=True)
    if is_blank(words):  # the reasoning has only begun
        last = {"role": "assistant", "content": f"{_OPEN}\n{reasoning}"}
    turn = write_turn(template, [*messages[:-1], last | {"content": last["content"] + _END_MARK}], variables)
    return turn.prompt + turn.text.partition(_END_MARK)[0]


def check_context(
    template: ChatTemplate, messages: Sequence[Message], turns: Sequence[int], variables: Variables
) -> None:
    """Refuses a message that the model is shown before none of its `turns`, and that is not one of them."""
    unseen: dict[int, str] | None = None
    for turn in reversed(turns):
        missing = template.left_out(messages[:turn], variables, add_generation_prompt=True)
        if unseen is None:
            unseen = {index: what for index, what in missing.items() if index not in turns}
        unseen = {index: what for index, what in unseen.items() if index >= turn or index in missing}
        if not unseen:
            return
    if unseen:
        raise left_out_error(unseen[min(unseen)])


def write_turn(template: ChatTemplate, messages: Sequence[Message], variables: Variables) -> Turn:
    """For the last message, which is the assistant's. Its text and its reasoning are all there."""
    history = messages[:-1]
    prompt = template.render(history, variables, add_generation_prompt=True)
    message = _place_reasoning(template, history, messages[-1], variables)
    missing = template.left_out([*history, message], variables).get(len(history))
    if missing:
        raise left_out_error(missing)

    opened, write = _turn_writer(template, history, prompt, variables)
    text = write(message)
    content = message.get("content") or ""
    if not _keeps(text, content):
        if _CLOSE in content and _OPEN not in content:  # drawn after a prompt that opened it
            content = f"{_OPEN}\n{content}"
        text = write(message | {"content": _END_MARK * 2}).replace(_END_MARK * 2, content)
    rest = _EMPTY_REASONING.sub("", text)
    if _OPEN in content and rest.startswith(_OPEN):  # the template has put an empty block before the message's own
        text = rest
    return Turn(prompt, _after_opening(opened, text, len(messages)))


def _reasoning(message: Message) -> str:
    return next((message[key] for key in REASONING_KEYS if not is_blank(message.get(key))), "")


def _place_reasoning(
    template: ChatTemplate, history: Sequence[Message], message: Message, variables: Variables
) -> Message:
    """Under a key that the template reads, or else in the text, between the usual tags."""
    reasoning = _reasoning(message)
    if not reasoning:
        return message
    bare = {key: value for key, value in message.items() if key not in REASONING_KEYS}
    content = message.get("content", "")
    if reasoning.strip() in content.rpartition(_CLOSE)[0]:
        return bare
    for key in REASONING_KEYS:
        if MARK in template.render([*history, bare | {key: MARK}], variables):
            return bare | {key: reasoning}
    return bare | {"content": f"{_OPEN}\n{reasoning.strip()}\n{_CLOSE}\n\n{content}"}


def _turn_writer(
    template: ChatTemplate, history: Sequence[Message], prompt: str, variables: Variables
) -> tuple[str, Callable[[Message], str]]:
    """What `prompt` has after the assistant's header, and a function that writes a message from that header on."""
    opened = _think_tail(prompt)

    def write(message: Message) -> str:
        whole = template.render([*history, message], variables)
        head = prompt.removesuffix(opened)
        return whole.removeprefix(head) if whole.startswith(head) else write_apart(message)

    # Where the template rewrites what came before, the turn is found from the end of the message before it.
    marked = [*history[:-1], history[-1] | {"content": (history[-1].get("content") or "") + MARK}]

    def after_history(*more: Message, **options: bool) -> str:
        return template.render([*marked, *more], variables, **options).partition(MARK)[2]

    def write_apart(message: Message) -> str:
        head = after_history(add_generation_prompt=True).removesuffix(opened)
        text = after_history(message)
        if not head or not text.startswith(head):
            raise InputError(
                f"the chat template does not write message {len(history) + 1} after its own generation prompt, "
                "so the assistant's part cannot be found. Give one that does in data.chat_template."
            )
        return text.removeprefix(head)

    plain = {"role": "assistant", "content": _END_MARK}
    if not opened and not template.render([*history, plain], variables).startswith(prompt):
        header = after_history(plain).partition(_END_MARK)[0].rstrip()
        opening = after_history(add_generation_prompt=True)
        opened = opening.removeprefix(header) if header and opening.startswith(header) else ""
    return opened, write


def _think_tail(prompt: str) -> str:
    found = THINK_TAIL.search(prompt[-_TAIL_CHARACTERS:])
    return found[0] if found else ""


def _keeps(text: str, content: str) -> bool:
    """Whether a written turn has all of its message's content, white space aside."""
    if content.strip() in text:
        return True
    reasoning, _, answer = content.rpartition(_CLOSE)
    reasoning = reasoning.strip().removeprefix(_OPEN)
    rest = "".join(text.split())
    for piece in [answer] if is_blank(reasoning) else [reasoning, _CLOSE, answer]:
        squeezed = "".join(piece.split())
        if squeezed not in rest:
            return False
        rest = rest[rest.index(squeezed) + len(squeezed) :]
    return True


def _after_opening(opened: str, text: str, number: int) -> str:
    """What is left of a turn's text once the prompt has written `opened`."""
    if text.startswith(opened):
        return text.removeprefix(opened)
    text = text.lstrip()
    if _CLOSE in opened:
        text = _EMPTY_REASONING.sub("", text)
        if text.startswith(_OPEN) or _CLOSE in text:
            raise InputError(
                f"message {number} has reasoning, and the chat template's prompt has closed {_OPEN} already. "
                "Turn thinking on, as with enable_thinking in data.chat_template_kwargs, or remove the reasoning."
            )
        return text
    if _OPEN in opened and not text.startswith(_OPEN) and _CLOSE not in text:
        return f"\n{_CLOSE}\n\n{text}"  # or the model would learn to answer inside its reasoning
    return text.removeprefix(opened.strip()).lstrip()
