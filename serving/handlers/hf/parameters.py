"""The bodies of OpenAI's requests. A parameter that is not here is refused, as is a value that cannot be honoured."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

MAX_CHOICES = 128
MAX_INPUTS = 2048


class Refusal(Exception):
    """A 400, with the fields of OpenAI's error."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param, self.code = param, code


def _listed(given: Any) -> Any:
    return [given] if isinstance(given, str) else given


def _texts(given: Any) -> Any:
    if isinstance(given, list) and given and isinstance(given[0], int | list):
        raise ValueError(
            "Send text. Token ids are usually those of OpenAI's tokenizer, which mean other words to this model. "
            "In LangChain, pass check_embedding_ctx_length=False"
        )
    return _listed(given)


def _prompts(given: Any) -> Any:
    return [given] if isinstance(given, list) and given and isinstance(given[0], int) else _listed(given)


def _document_text(given: Any) -> Any:
    return given["text"] if isinstance(given, dict) and list(given) == ["text"] else given


def _joined(given: Any) -> Any:
    if not isinstance(given, list):
        return given
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in given):
        raise ValueError("Only parts of the type `text` are supported")
    return "".join(part["text"] for part in given)


Text = Annotated[str, Field(min_length=1)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given


class Body(Section):
    model: str = ""
    # These label a request, and ask for nothing.
    user: str = ""
    safety_identifier: str = ""
    prompt_cache_key: str = ""
    metadata: dict[str, Any] = {}

    @classmethod
    def read(cls, given: Any) -> Self:
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            fault = error.errors()[0]
            param = ".".join(map(str, fault["loc"])) or None
            if fault["type"] == "extra_forbidden":
                raise Refusal(f"The parameter {param} is not supported.", param, "unsupported_parameter") from None
            raise Refusal(f"{param or 'The body'}: {fault['msg'].removeprefix('Value error, ')}.", param) from None


class StreamOptions(Section):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class JsonSchema(Section):
    name: str = ""
    description: str = ""
    definition: dict[str, Any] = Field({}, alias="schema")
    strict: bool = True


class ResponseFormat(Section):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None


class Generation(Body):
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] = 1
    top_p: Annotated[float, Field(ge=0, le=1)] = 1
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    stop: Annotated[list[Annotated[Text, Field(max_length=1000)]], BeforeValidator(_listed), Field(max_length=16)] = []
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] = 0
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] = 0
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = {}
    response_format: ResponseFormat = ResponseFormat()
    # These are not OpenAI's, but llama.cpp's and vLLM's clients send them.
    top_k: Annotated[int, Field(ge=-1), AfterValidator(lambda count: max(count, 0))] = 0
    min_p: Annotated[float, Field(ge=0, le=1)] = 0
    repetition_penalty: Annotated[float, Field(gt=0)] = 1
    ignore_eos: bool = False


class Completion(Generation):
    prompt: Annotated[list[Text] | list[list[int]], BeforeValidator(_prompts), Field(min_length=1)]
    max_tokens: Annotated[int, Field(ge=1)] = 16
    logprobs: Annotated[int, Field(ge=0, le=20)] | None = None
    echo: Literal[False] = False
    best_of: Literal[1] = 1


class FunctionCall(Section):
    model_config = ConfigDict(extra="ignore")  # Clients hand back what they have added to our answer.

    name: str
    arguments: str


class ToolCall(Section):
    model_config = ConfigDict(extra="ignore")

    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(Section):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str, BeforeValidator(_joined)] = ""
    name: str | None = None
    tool_calls: list[ToolCall] = []
    tool_call_id: str | None = None
    annotations: Annotated[list[Any], Field(max_length=0)] = []
    refusal: str = Field("", exclude=True)
    parsed: Any = Field(None, exclude=True)  # OpenAI's client adds it to our answer, and hands it back.

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError("It has no content")
        self.content = self.content or self.refusal
        return self


class Function(Section):
    name: Annotated[str, Field(pattern=r"^[\w.-]{1,64}$")]
    description: str = ""
    parameters: dict[str, Any] = {"type": "object", "properties": {}}
    strict: bool = False


class Tool(Section):
    type: Literal["function"]
    function: Function


class Chat(Generation):
    messages: Annotated[list[Message], Field(min_length=1)]
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=20)] = 0
    tools: Annotated[list[Tool], Field(max_length=128)] = []
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    store: Literal[False] = False
    service_tier: Literal["auto", "default"] = "auto"
    modalities: list[Literal["text"]] = ["text"]


class Embedding(Body):
    input: Annotated[list[Text], BeforeValidator(_texts), Field(min_length=1, max_length=MAX_INPUTS)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    truncate: bool = False


class Reranking(Body):
    query: Text
    documents: Annotated[
        list[Annotated[str, BeforeValidator(_document_text)]], Field(min_length=1, max_length=MAX_INPUTS)
    ]
    top_n: Annotated[int, Field(ge=1)] | None = None
    return_documents: bool = True
    truncate: bool = False


class Transcription(Body):
    file: bytes
    language: str | None = None
    temperature: Annotated[float, Field(ge=0, le=1)] = 0
    response_format: Literal["json", "text"] = "json"
    stream: Literal["false"] = "false"
    prompt: Literal[""] = ""
