"""Fetches a model's files from the hub, or finds them in its cache."""

import logging
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from pathlib import Path

from huggingface_hub import HfApi, ModelInfo, hf_hub_download, snapshot_download
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)

from render_serve.protocol.errors import SetupError

logger = logging.getLogger(__name__)

PATIENCE_S = 1.5  # How long a start waits for the hub when the files are already here.
FIRST_PATIENCE_S = 10.0


def fetch(model: str, revision: str | None, patterns: Sequence[str]) -> Path:
    cached = _cached(model, revision, patterns)
    if cached and cached.name == revision:
        return cached
    latest = _latest(model, revision, PATIENCE_S if cached else FIRST_PATIENCE_S)
    if cached and not latest:
        logger.info("the hub did not answer; using the cached files of %s", model)
        return cached
    commit, files = (latest.sha, latest.siblings or []) if latest else (None, [])
    wanted = [f.rfilename for f in files if any(fnmatchcase(f.rfilename, p) for p in patterns)]
    if cached and cached.name == commit and all((cached / name).exists() for name in wanted):
        return cached
    try:
        # By name, as transformers does: behind a mirror that cannot list a commit's tree,
        # `snapshot_download` fetches nothing and returns whatever part is cached.
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda name: hf_hub_download(model, name, revision=revision), wanted))
        return Path(snapshot_download(model, revision=revision, allow_patterns=list(patterns)))
    except Exception as error:  # The hub client lets its HTTP library's errors through.
        raise SetupError(_explain(model, revision, error)) from error


def _cached(model: str, revision: str | None, patterns: Sequence[str]) -> Path | None:
    try:
        folder = snapshot_download(
            model, revision=revision, allow_patterns=list(patterns), local_files_only=True
        )
    except (OSError, ValueError):
        return None
    return Path(folder)


def _latest(model: str, revision: str | None, patience_s: float) -> ModelInfo | None:
    answers: list[ModelInfo] = []

    def ask() -> None:
        try:
            answers.append(HfApi().model_info(model, revision=revision, timeout=patience_s))
        except Exception:  # The cached files will do, or else the download names the cause.
            logger.debug("cannot ask the hub about %s", model, exc_info=True)

    # A thread, because the client's timeout covers neither name resolution nor its retries.
    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(patience_s)
    return answers[0] if answers else None


def _explain(model: str, revision: str | None, error: Exception) -> str:
    cause = str(error).strip().partition("\n")[0]
    if isinstance(error, HFValidationError):
        return f"{model!r} is neither a folder nor a hub name such as owner/model"
    if isinstance(error, GatedRepoError):
        return f"{model} is gated: accept its terms on the hub and set HF_TOKEN"
    if isinstance(error, RevisionNotFoundError):
        return f"{model} has no revision {revision!r}"
    if isinstance(error, RepositoryNotFoundError):
        return f"{model!r} is neither a folder nor a hub model (a private one needs HF_TOKEN)"
    if isinstance(error, LocalEntryNotFoundError):
        refusal = error.__cause__
        answered = isinstance(refusal, HfHubHTTPError) and refusal.response.status_code
        suspects = "the name, --revision and HF_TOKEN" if revision else "the name and HF_TOKEN"
        outcome = f"answered {answered}: check {suspects}" if answered else "is out of reach"
        return f"{model!r} is neither a folder nor fully cached, and the hub {outcome}"
    return f"cannot download {model!r}: {cause}"
