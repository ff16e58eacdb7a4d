"""The request bodies of /v1/embeddings, /classify, /score and /rerank."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, BeforeValidator, ConfigDict, Field, StrictInt, StrictStr

from core import PoolingParams
from core_api.protocols.chat_request import Chat, Message
from core_api.protocols.fields import Items, RequestModel, either


def _as_texts(value: Any) -> Any:
    """Also accept one text alone, and Cohere's and Jina's `{"text": ...}` for a text."""
    items = value if isinstance(value, list) else [value]
    return [x["text"] if isinstance(x, dict) and x.keys() == {"text"} else x for x in items]


Texts = Annotated[
    Items[StrictStr],
    Field(min_length=1),
    BeforeValidator(_as_texts),
    either("a text, or a list of at least one text"),
]
Input = Annotated[
    StrictStr | Items[StrictStr] | Items[StrictInt] | Items[Items[StrictInt]],
    either("a text, token ids, or a list of texts or of lists of token ids"),
]


class PoolingRequest(RequestModel, PoolingParams):
    """The base of these requests: every pooling parameter, and the HTTP options."""

    model_config = ConfigDict(extra="ignore", validate_assignment=False)

    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {
        "chat_template": (),
        "stream": (False,),
        **dict.fromkeys(("max_tokens_per_doc", "max_tokens_per_query"), (0,)),
        **dict.fromkeys(("max_chunks_per_doc", "rank_fields", "task"), ()),
    }

    model: str | None = None
    priority: int = 0
    use_activation: bool | None = Field(
        default=None, validation_alias=AliasChoices("use_activation", "normalize", "activation")
    )

    def params(self) -> PoolingParams:
        return PoolingParams(**{name: getattr(self, name) for name in PoolingParams.model_fields})


class ClassifyRequest(PoolingRequest, Chat):
    """The body of a /classify request: inputs, or else one conversation."""

    input: Input | None = None
    messages: Items[Message] = []
    add_generation_prompt: bool = False


class EmbeddingRequest(ClassifyRequest):
    """The body of a /v1/embeddings request."""

    encoding_format: Literal["float", "base64"] = "float"
    embed_dtype: Literal["float32", "float16"] = "float32"
    endianness: Literal["native", "little", "big"] = "native"


class ScoreRequest(PoolingRequest):
    """The body of a /score request, under any of vLLM's names for its two sides."""

    queries: Texts = Field(validation_alias=AliasChoices("queries", "text_1", "data_1"))
    documents: Texts = Field(
        validation_alias=AliasChoices("documents", "items", "text_2", "data_2")
    )


class RerankRequest(PoolingRequest):
    """The body of a /rerank request."""

    query: StrictStr
    documents: Texts
    top_n: int = Field(default=0, ge=0)
    return_documents: bool = True
