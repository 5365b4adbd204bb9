"""The client's exceptions, each as one sentence with its cure."""

import json
from pathlib import Path

from huggingface_hub import constants, errors

# httpx or httpx2, whichever this release of the client uses.
from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

# The hub's Xet transfers report some failures as a RuntimeError.
FAILURES = (OSError, RuntimeError, ValueError, httpx.HTTPError, errors.XetDownloadError)


def explain(error: Exception, model: str, revision: str | None, folder: Path | None) -> str:
    match error:
        case errors.GatedRepoError():
            return (
                f"{model} is gated; accept its terms at https://huggingface.co/{model}, then log "
                "in with `hf auth login` or set HF_TOKEN"
            )
        case errors.RevisionNotFoundError():
            return (
                f"{model} has no revision {revision!r}; give one of its branches, tags or commits"
            )
        case errors.RepositoryNotFoundError() | errors.HFValidationError():
            return (
                f"{model} is neither a local path nor a model on the Hugging Face hub; check the "
                "spelling, or log in with `hf auth login` if it is private"
            )
        case errors.DisabledRepoError():
            return f"{model} has been disabled on the Hugging Face hub; choose another model"
        case errors.OfflineModeIsEnabled():
            return f"{model} is not in the cache, or not all of it; unset HF_HUB_OFFLINE to get it"
        case errors.HfHubHTTPError():
            status = error.response.status_code
            refused = status in (401, 403, 404)
            cure = "check the spelling and your access to it" if refused else "try again later"
            return f"the Hugging Face hub answered HTTP {status} for {model}; {cure}"
        case errors.LocalEntryNotFoundError(__cause__=Exception() as cause):
            return explain(cause, model, revision, folder)
        case json.JSONDecodeError():
            return (
                f"cannot download {model} (a web page answered in place of the hub); sign in to "
                "the network, or check the proxy and HF_ENDPOINT"
            )
        case OSError(strerror=str(reason)) if not isinstance(error, ConnectionError | TimeoutError):
            place = folder or constants.HF_HUB_CACHE
            return (
                f"cannot save {model} in {place} ({reason}); make room or get access there, or "
                "choose another place with HF_HOME or `warpfuse download --to`"
            )
        case _:
            reason = str(error).partition("\n")[0] or type(error).__name__
            return f"cannot download {model} ({reason}); check the network and the disk, and retry"
