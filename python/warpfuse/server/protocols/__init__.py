"""What each POST route makes of its JSON. Nothing here knows HTTP, so a batch uses it too."""

from collections.abc import Callable
from typing import Any

from warpfuse.engine import InferenceEngine
from warpfuse.server.limits import check_model
from warpfuse.server.protocols import tokens
from warpfuse.server.protocols.call import Call
from warpfuse.server.protocols.chat_reply import ChatCall
from warpfuse.server.protocols.chat_request import ChatRequest
from warpfuse.server.protocols.completions import CompletionCall, CompletionRequest
from warpfuse.server.protocols.messages_reply import MessagesCall
from warpfuse.server.protocols.messages_request import MessagesRequest
from warpfuse.server.protocols.responses_reply import ResponsesCall
from warpfuse.server.protocols.responses_request import ResponsesRequest
from warpfuse.server.settings import ServerSettings
from warpfuse.server.validation import Json, validate

_Reader = Callable[[Any, InferenceEngine, ServerSettings], Call | Json]

# The model of each route's body, and what reads it.
POST_ROUTES: dict[str, tuple[Any, _Reader]] = {
    "/v1/completions": (CompletionRequest, CompletionCall),
    "/v1/chat/completions": (ChatRequest, ChatCall),
    "/v1/responses": (ResponsesRequest, ResponsesCall),
    "/v1/messages": (MessagesRequest, MessagesCall),
    "/v1/messages/count_tokens": (MessagesRequest, tokens.count),
    "/tokenize": (tokens.TokenizeRequest, tokens.tokenize),
    "/detokenize": (tokens.DetokenizeRequest, tokens.detokenize),
}


def read_request(
    path: str, body: object, engine: InferenceEngine, settings: ServerSettings
) -> Call | Json:
    """The Call to run, or the reply itself if nothing is to be generated. It blocks."""
    model, read = POST_ROUTES[path]
    request = validate(model, body)
    check_model(request.model, settings)
    return read(request, engine, settings)
