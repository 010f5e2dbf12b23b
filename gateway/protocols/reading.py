"""What the readers of all protocols share: field types, text parts, tools, sampling values and errors.

Invariants:
- A field that is null counts as absent, because SDKs that serialize typed objects write null for every unset field.
- An unknown field is ignored.
- Text is never trimmed or cleaned.

`param` is always the path of a field in the request, such as `messages[3].content`, for use in an error.
"""

import re
from collections.abc import Collection, Iterable, Sequence
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from forgeway.jsontext import dumps, storable

from .. import limits
from ..conversation import Message, Reference, Refusal, Role, Sampling, Tool

T = TypeVar("T")
Mode = Literal["auto", "none", "required"]
Name = Annotated[str, Meta(min_length=1, max_length=limits.NAME_CHARACTERS)]
Subject = Annotated[str, Meta(max_length=limits.SUBJECT_CHARACTERS)]
Stop = Annotated[str, Meta(max_length=limits.STOP_CHARACTERS)]
Stops = Annotated[list[Stop], Meta(max_length=limits.STOP_STRINGS)]
TokenCount = Annotated[int, Meta(ge=1, le=2**63 - 1)]
TopLogprobs = Annotated[int, Meta(ge=0, le=20)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Schema = dict[str, Any]
Images = Literal["refuse", "placeholder"]

IMAGE_NOTE = "[An image was here. You cannot see images.]"
PROMPT_ROLES: dict[str, Role] = {"user": "user", "system": "system", "developer": "system"}
"""OpenAI's roles for what a client writes, as chat templates know them."""
_TEXT_PARTS = frozenset({"text", "input_text", "output_text", "summary_text", "reasoning_text", "refusal"})
_IMAGE_PARTS = frozenset({"image", "image_url", "input_image"})


class Part(Struct):
    type: str = "text"
    text: str | None = None
    refusal: str | None = None


Content = str | Annotated[list[Part], Meta(max_length=limits.PARTS)] | None


class Earlier(Struct, frozen=True):
    """What has been read from the first items of a request's history. `read` is then given only the other items."""

    items: int
    messages: list[Message]
    references: list[Reference]
    notable: list[Any]
    """Those parsed items that tell more than their messages do, such as one that defines a tool."""

    def extended(
        self, items: int, messages: Iterable[Message], notable: Iterable[Any], references: Iterable[Reference] = ()
    ) -> "Earlier":
        messages, references = [*self.messages, *messages], [*self.references, *references]
        return Earlier(self.items + items, messages, references, [*self.notable, *notable])


NOTHING_EARLIER = Earlier(0, [], [], [])


class OutputFormat(Struct):
    type: str
    schema: Schema | None = None


class Body(Struct, kw_only=True):
    """The fields that have the same name in every protocol."""

    model: Name
    stream: bool | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1, le=2**31 - 1)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    include_stop_str_in_output: bool | None = None
    guided_json: Schema | str | None = None
    structured_outputs: dict[str, Any] | None = None

    def sampling(self, max_tokens: int | None, stop: Iterable[str], json_schema: Schema | None) -> Sampling:
        top_k = self.top_k
        if self.top_p == 0:
            top_k = 1  # the protocols use a top_p of 0 for greedy sampling, but engines reject it
        elif top_k in (0, -1):
            top_k = None  # both mean "no limit"
        return Sampling(
            max_tokens=max_tokens,
            temperature=self.temperature,
            top_p=self.top_p or None,
            top_k=top_k,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            seed=self.seed,
            stop=tuple(filter(None, stop)),
            include_stop=bool(self.include_stop_str_in_output),
            json_schema=self._one_schema(json_schema),
        )

    def _one_schema(self, protocols_own: Schema | None) -> Schema | None:
        """vLLM has fields of its own for the JSON schema of the reply, which may hold it as text."""
        outputs = self.structured_outputs or {}
        given = {"guided_json": self.guided_json, "structured_outputs.json": outputs.get("json")}
        if outputs.get("json_object"):
            given["structured_outputs.json_object"] = {"type": "object"}
        found = protocols_own
        for param, value in given.items():
            if not value:
                continue
            schema = arguments_object(value) if isinstance(value, str) else value
            if not isinstance(schema, dict):
                raise invalid(param, "expected a JSON schema")
            if found not in (None, schema):
                raise invalid(param, "the request already asks for another JSON schema; give only one")
            found = schema
        return found


def parse(body: object, shape: type[T]) -> T:
    """Check a parsed JSON body against a struct, and convert it."""
    try:
        return msgspec.convert(body, shape)
    except msgspec.ValidationError as error:
        raise _validation_refusal(str(error)) from None
    except UnicodeEncodeError:
        raise invalid(None, "A field name or a keyword holds half of a surrogate pair") from None


def _validation_refusal(message: str) -> Refusal:
    """msgspec's `ValidationError` has no attributes, so the field's path has to be taken from its message."""
    problem, _, path = message.rpartition(" - at `$")
    if problem:
        problem = problem[:200].replace("`", "")
        return invalid(path.strip(".`"), problem[0].lower() + problem[1:])
    if missing := re.fullmatch(r"Object missing required field `(\w+)`", message):
        return invalid(missing[1], "this field is required")
    return invalid(None, message)


def invalid(param: str | None, problem: str) -> Refusal:
    return Refusal(400, "invalid_request", f"{param}: {problem}." if param else f"{problem}.", param=param)


def unsupported(param: str, what: str, fix: str) -> Refusal:
    return Refusal(400, "unsupported", f"{param}: Forgeway cannot serve {what}. {fix}.", param=param)


def not_text(param: str, kind: str) -> Refusal:
    fix = "It trains on text only: send no images, audio or files"
    return unsupported(param, f"content of type {kind[:64]!r}", fix)


def in_place_of(kind: str, param: str, images: Images) -> str:
    """What the model reads in place of a part that is not text."""
    if kind not in _IMAGE_PARTS:
        raise not_text(param, kind)
    if images == "refuse":
        fix = 'It trains on text only: set gateway.images = "placeholder" to give the model a note in their place'
        raise unsupported(param, "images", fix)
    return IMAGE_NOTE


def required(value: T | None, param: str) -> T:
    if value is None:
        raise invalid(param, "this field is required")
    return value


def identifier(value: str, param: str) -> str:
    """Check a value that goes into a Postgres `text` column, or is looked up in one."""
    if storable(value) != value:
        raise invalid(param, "must not hold NUL or half of a surrogate pair")
    return value


def text_of(content: str | Sequence[Part] | None, param: str, images: Images, *, sampled: bool = False) -> str:
    """The text of a message. Set `sampled` for an assistant's: its parts must join to exactly what the model wrote."""
    if content is None or isinstance(content, str):
        return content or ""
    texts = []
    for index, part in enumerate(content):
        if part.type not in _TEXT_PARTS:
            texts.append(in_place_of(part.type, f"{param}[{index}]", images))
            continue
        text = part.refusal if part.type == "refusal" else part.text
        if text is None:
            raise invalid(f"{param}[{index}].text", "this field is required")
        texts.append(text)
    return "".join(texts) if sampled else join(texts)


def join(texts: list[str]) -> str:
    """Join text parts, with a line break only where their words would otherwise run together."""
    if len(texts) == 1:
        return texts[0]
    pieces: list[str] = []
    for text in filter(None, texts):
        if pieces and not (pieces[-1][-1].isspace() or text[0].isspace()):
            pieces.append("\n")
        pieces.append(text)
    return "".join(pieces)


def arguments_text(arguments: str | dict[str, Any] | None) -> str:
    """A tool call's arguments as JSON text. Clients send either that or an object."""
    if arguments is None or isinstance(arguments, str):
        return arguments or ""
    try:
        return dumps(arguments).decode()
    except (RecursionError, TypeError, ValueError):
        raise Refusal(400, "too_deep", "A tool call's arguments are nested too deeply.") from None


def arguments_object(arguments: str) -> dict[str, Any] | None:
    """A tool call's arguments as an object, or None unless they are an object that any JSON parser accepts."""
    try:
        return msgspec.json.decode(arguments, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeEncodeError, RecursionError):
        return None


def function_tool(name: str, description: str | None, parameters: Schema | None) -> Tool:
    function: dict[str, Any] = {"name": identifier(name, "tools")}
    if description is not None:
        function["description"] = description
    if parameters is not None:
        function["parameters"] = parameters
    return {"type": "function", "function": function}


def check_choice(mode: Mode, forced: str | None, offered: Collection[str]) -> None:
    if forced is not None and forced not in offered:
        raise invalid("tool_choice", f"{forced!r} is not one of the function tools in this request")
    if mode == "required" and not offered:
        raise invalid("tool_choice", "a tool call is required, but the request has no function tools")


def output_schema(output: OutputFormat | None, param: str) -> Schema | None:
    """The JSON schema that the reply must follow, if the request asks for one."""
    if output is None or output.type == "text":
        return None
    if output.type in ("json_object", "json_schema"):
        return output.schema or {"type": "object"}
    raise unsupported(param, f"the output format {output.type[:64]!r}", "Use text, json_object or json_schema")
