"""Which token IDs a worker takes."""

from collections.abc import Sequence
from dataclasses import dataclass

from render_serve.engine_worker.engine_options import WorkerOptions
from render_serve.fingerprint.manifest import Manifest
from render_serve.protocol.engine import TokenRequest
from render_serve.protocol.errors import FingerprintMismatch, SetupError


@dataclass(frozen=True, kw_only=True)
class Gate:
    digests: Sequence[str]  # An incomplete fingerprint matches nothing, so it is not among them.
    require_fingerprint: bool = False
    accepts_text: bool = True
    escapes_control_tokens: bool = True

    def check(self, request: TokenRequest) -> None:
        if request.origin is not None or request.fingerprint in self.digests:
            return  # With an origin, this very process rendered the IDs.
        if request.fingerprint is not None:
            raise FingerprintMismatch(
                f"the token IDs carry the fingerprint {request.fingerprint[:80]!r}, but this "
                f"worker takes {' or '.join(self.digests) or 'none'}; "
                "`render-serve diff` explains the difference",
                param="fingerprint",
            )
        if self.require_fingerprint:
            raise FingerprintMismatch(
                "the token IDs carry no fingerprint, and this worker has --require-fingerprint",
                param="fingerprint",
            )


def read_manifests(options: WorkerOptions) -> list[Manifest]:
    """The manifests of a worker without a tokenizer; none for any other. Raises `SetupError`."""
    paths = options.fingerprint
    if options.skip_tokenizer_init and not paths:
        raise SetupError(
            "--skip-tokenizer-init needs --fingerprint FILE: "
            "write one with `render-serve fingerprint MODEL --json`"
        )
    if paths and not options.skip_tokenizer_init:
        raise SetupError(
            "--fingerprint needs --skip-tokenizer-init: a worker that renders has its own"
        )
    manifests = [Manifest.from_file(path) for path in paths]
    for path, manifest in zip(paths, manifests, strict=True):
        if not manifest.complete:
            raise SetupError(f"the fingerprint in {path} is incomplete, so it matches nothing")
        if manifest.vocabulary != manifests[0].vocabulary:
            raise SetupError(f"{path} and {paths[0]} have different vocabularies")
    return manifests
