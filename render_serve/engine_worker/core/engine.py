"""The engine: sequences go in, and each `step` gives the tokens of one forward pass."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from render_serve.engine_worker.core.admission import check_request
from render_serve.engine_worker.core.batching import lay_out, to_device
from render_serve.engine_worker.core.block_pool import BlockPool
from render_serve.engine_worker.core.graphs import StepGraphs, cuda_capture
from render_serve.engine_worker.core.image_encoder import ImageEncoder
from render_serve.engine_worker.core.job import Chunk, Job, Tile
from render_serve.engine_worker.core.masks import ask_for_masks, wait_for_masks
from render_serve.engine_worker.core.out_of_memory import StepOutOfMemory, is_out_of_memory, remedy
from render_serve.engine_worker.core.pictures import Cutter, Pictures
from render_serve.engine_worker.core.scheduler import Scheduler
from render_serve.engine_worker.core.sizing import new_caches, size_cache, warm_up
from render_serve.engine_worker.core.sliding_pool import SlidingPool
from render_serve.engine_worker.core.step_timer import StepTimer
from render_serve.engine_worker.engine_options import EngineOptions
from render_serve.engine_worker.grammars.limits import Limits, limits_for
from render_serve.engine_worker.models.model import Model
from render_serve.engine_worker.sampling.grammar import GrammarCompiler
from render_serve.engine_worker.sampling.sampler import Draws, draw, score
from render_serve.engine_worker.sampling.state import SamplingState
from render_serve.kernels.transfers import mark, upload
from render_serve.protocol.engine import FinishReason, PositionLogprobs, TokenDelta, TokenRequest
from render_serve.protocol.errors import NotFound, RenderError, ServeError, Unavailable, refuse
from render_serve.protocol.images import ImageSpan
from render_serve.protocol.rendered import TokenIds

logger = logging.getLogger(__name__)

# Prompt logprobs are computed this many logits at a time, to bound their memory.
_SCORED_LOGITS = 1 << 23
# After its forward pass, a step waits for late masks this long, or for half the time of that pass.
# After waiting in vain, it does not wait for that sequence's next few tokens.
_GRACE_SECONDS = 0.005
_GRACELESS_TOKENS = 16
_IDLE_SECONDS = 0.25


class TokenizerInfo(NamedTuple):
    """What the tokenizer adds to the model's configuration."""

    tokenizer_json: str
    eos_token_ids: tuple[int, ...] = ()


class Output(NamedTuple):
    job: Job
    result: TokenDelta | ServeError  # An error, like a finish reason, ends the job.


class _Pass(NamedTuple):
    """A forward pass, which a GPU may still be running."""

    chunks: list[Chunk]
    hidden: Tensor
    end: torch.cuda.Event | None


class _Drawn(NamedTuple):
    jobs: list[Job]
    draws: Draws


class Engine:
    """Belongs to one thread, except for `begin`, `prepare` and `wake`."""

    def __init__(
        self,
        model: Model,
        options: EngineOptions,
        vocabulary: TokenizerInfo | None = None,
        clock: Callable[[], float] = time.monotonic,
        cutter: Cutter | None = None,
    ) -> None:
        """Allocates the KV cache. Raises `SetupError`.

        Without `vocabulary` it refuses grammars, and without `cutter` images.
        """
        self.model = model
        self._clock = clock
        self._remedy = remedy(options, model.kernels.device)
        self._woken = threading.Event()
        size = model.config.vocab_size
        ends = (*model.config.eos_token_ids, *(vocabulary.eos_token_ids if vocabulary else ()))
        self._eos_token_ids = [token for token in dict.fromkeys(ends) if 0 <= token < size]
        on_gpu = model.kernels.device.type == "cuda"
        tokens = options.max_num_batched_tokens or (8192 if on_gpu else 512)
        seqs = min(options.max_num_seqs or (256 if on_gpu else 64), tokens)
        limits = limits_for(seqs, options.max_grammar_memory)
        self.grammars = vocabulary and _open_grammars(vocabulary, size, self._eos_token_ids, limits)
        with torch.inference_mode():
            blocks, longest, window, pages = size_cache(model, options, tokens, seqs)
            self.caches = new_caches(model, pages or blocks, options.block_size, bool(window))
            # A sequence that is alone must always fit, or preemption could never end.
            self.max_model_len = min(model.config.max_model_len, longest * options.block_size)
            self.graphs: StepGraphs | None = None
            if on_gpu and model.kernels.name == "triton":
                warm_up(model, self.caches, tokens)
                if not options.enforce_eager:
                    self.graphs = StepGraphs(
                        model, self.caches, seqs, tokens, self.max_model_len, cuda_capture()
                    )
        shape = (blocks, options.block_size, options.enable_prefix_caching)
        self.pool = SlidingPool(*shape, window, pages) if window else BlockPool(*shape)
        # On a CPU there is nothing to overlap with, and tokens would only come a step later.
        self.overlap = on_gpu and options.async_scheduling
        self._launched: _Pass | None = None
        # A GPU runs behind the host, so the host's clock does not time its steps.
        timer = None if on_gpu else StepTimer(model.config)
        self.encoder: ImageEncoder | None = None
        if model.tower and cutter:
            pictures = Pictures(model.tower.config, cutter)
            self.encoder = ImageEncoder(model, pictures, options.block_size, self.wake)
        self.scheduler = Scheduler(self.pool, seqs, tokens, timer, self.encoder)

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting or self._launched)

    def prepare(self, request: TokenRequest) -> Job:
        """Checks a request and compiles its grammar, on any thread. Raises `RenderError`."""
        job = self.begin(request)
        if (grammar := job.sampling.grammar) and (error := grammar.refusal(admitting=True)):
            grammar.close()
            raise error
        return job

    def begin(self, request: TokenRequest) -> Job:
        """`prepare`, for a caller that cannot block. It must await the grammar's verdict."""
        config, params, prompt = self.model.config, request.sampling, request.token_ids
        check_request(request, config.vocab_size, self.max_model_len)
        adapters = self.model.adapters
        if request.adapter is not None and request.adapter not in adapters:
            raise NotFound(f"this worker has no adapter {request.adapter[:200]!r}", param="model")
        grammar, tiles = None, self._tiles(request)
        if params.structured_outputs is not None:
            if self.grammars is None:
                raise RenderError(
                    "this worker cannot constrain its output: it has no tokenizer for grammars",
                    param="structured_outputs",
                )
            grammar = self.grammars.open(params.structured_outputs, request.cache_salt)
        sampling = SamplingState(params, prompt, self._eos_token_ids, grammar)
        wanted = self.max_model_len if params.max_tokens is None else params.max_tokens
        return Job(
            request,
            self.pool.new_table(prompt, request.cache_salt, request.images, request.adapter),
            sampling,
            prompt_len=len(prompt),
            max_len=min(len(prompt) + wanted, self.max_model_len),
            prompt_hash=hash(prompt.tobytes()),
            adapter=-1 if request.adapter is None else adapters.index(request.adapter),
            prompt_logprobs=[] if params.prompt_logprobs is None else [None],
            tiles=tiles,
            images_end=tiles[-1].end if tiles else 0,
        )

    def add(self, request: TokenRequest | Job) -> Job:
        """Queues a request, or the job that `prepare` made of one."""
        job = request if isinstance(request, Job) else self.prepare(request)
        self.scheduler.add(job)
        return job

    def abort(self, job: Job) -> None:
        """The job gives no more output. It may have ended already."""
        self.scheduler.remove(job)

    def truncate(
        self,
        token_ids: TokenIds,
        keep: int,
        cache_salt: str | None = None,
        images: Sequence[ImageSpan] = (),
        adapter: str | None = None,
    ) -> int:
        """Frees this prompt's idle blocks past its first `keep` tokens, and says how many."""
        return self.pool.truncate(self.pool.new_table(token_ids, cache_salt, images, adapter), keep)

    def wake(self) -> None:
        """Ends the wait of a step in which every sequence is waiting for its mask or its pixels."""
        self._woken.set()

    def step(self) -> list[Output]:
        """Runs one forward pass. A step that only advances prompts, or waits, has no output.

        With `overlap`, it leaves its pass running, and gives the tokens of the one before.
        """
        began = self._clock()
        outputs: list[Output] = []
        try:
            with torch.inference_mode():
                chunks = self._run_ahead(outputs) if self.overlap else self._run(outputs)
                encoded = self.encoder and self._encode(self.encoder, outputs)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            device, advice = self.model.kernels.device, self._remedy
            if isinstance(error, MemoryError) and device.type != "cpu":
                device, advice = torch.device("cpu"), "give the worker more of the host's memory"
            raise StepOutOfMemory(f"a step ran out of memory on {device}: {advice}") from error
        if not (chunks or encoded or outputs) and self.scheduler.running:
            self._woken.wait(_IDLE_SECONDS)
            self._woken.clear()
        self.scheduler.elapse(self._clock() - began)
        return outputs

    def _tiles(self, request: TokenRequest) -> Sequence[Tile]:
        if not request.images:
            return ()
        if self.encoder is None:
            cause = (
                "its fingerprint has no images" if self.model.tower else "it has no vision tower"
            )
            refuse(request.images[0].param, f"is an image, which this worker cannot take: {cause}")
        return self.encoder.pictures.tiles(request)

    def _encode(self, encoder: ImageEncoder, outputs: list[Output]) -> bool:
        """Gives the tower its part of the step, and says whether it had work."""
        for job, error in encoder.look_ahead(self.scheduler.running):
            self.scheduler.remove(job)
            outputs.append(Output(job, error))
        if busy := encoder.busy:
            encoder.encode(*self.scheduler.spare, self._clock)
        return busy

    def _run(self, outputs: list[Output]) -> list[Chunk]:
        if not (chunks := self.scheduler.plan()):
            return chunks
        ask_for_masks(chunks)
        timer = self.scheduler.timer
        work = timer.measure(chunks) if timer else (0.0, 0.0)
        began = self._clock()
        forward = self._launch(chunks)
        forward_seconds = self._clock() - began
        self.scheduler.complete(chunks)
        wait_for_masks(chunks, forward.end, max(_GRACE_SECONDS, forward_seconds / 2))
        began = self._clock()
        if drawn := self._draw(forward, outputs):
            self._collect(drawn, outputs)
        if timer:
            timer.learn(work, forward_seconds, self._clock() - began)
        return chunks

    def _run_ahead(self, outputs: list[Output]) -> list[Chunk]:
        """Queues a pass behind the last one's draws, and only then waits for their tokens.

        A pass is not drawn from until the next step. So penalties and grammars always know the
        token before, and masks are computed while the pass runs.
        """
        drawn = None
        if last := self._launched:
            wait_for_masks(last.chunks, last.end, _GRACE_SECONDS)
            drawn = self._draw(last, outputs)
        chunks = self.scheduler.plan()
        tokens = drawn.draws.tokens if drawn else None
        self._launched = self._launch(chunks, tokens) if chunks else None
        if drawn:
            self._collect(drawn, outputs)
        elif last and last.end:  # Or a long prompt would be queued whole, ahead of all else.
            last.end.synchronize()
        self.scheduler.complete(chunks)  # Only now are the tokens of full blocks known.
        ask_for_masks(chunks)
        return chunks

    def _draw(self, forward: _Pass, outputs: list[Output]) -> _Drawn | None:
        """Scores prompts, and starts on a token for each job at its end that has its mask."""
        chunks, hidden, _ = forward
        ready, rows, kept, row = [], [], [], 0
        for job, start, end in chunks:
            row += end - start
            if not job.table.blocks:  # It has ended since the pass began.
                continue
            if job.scoring_prompt:
                self._score_prompt(job, hidden[row - end + start : row], start)
            if end < len(job.table.tokens):
                continue
            grammar = job.active_grammar
            if grammar and job.mask_pending:
                job.hidden = hidden[row - 1 : row].clone()
                if end >= job.grace_from:
                    job.grace_from = end + _GRACELESS_TOKENS
                grammar.ask().add_done_callback(lambda _: self.wake())
            elif grammar and (error := grammar.refusal()):
                self.scheduler.remove(job)
                outputs.append(Output(job, error))
            elif job.hidden is None:
                ready.append(job)
                rows.append(row - 1)
            else:
                kept.append((job, job.hidden))
                job.hidden = None
        if not (ready or kept):
            return None
        if len(rows) < row:
            hidden = hidden[upload(np.array(rows, np.int64), hidden.device)]
        if kept:
            ready += [job for job, _ in kept]
            hidden = torch.cat([*([hidden] if rows else []), *(last for _, last in kept)])
        states = [job.sampling for job in ready]
        draws = draw(self.model.logits(hidden), states, self.model.kernels)
        for row, job in enumerate(ready):
            job.row = row
            job.table.tokens.append(0)
        return _Drawn(ready, draws)

    def _collect(self, drawn: _Drawn, outputs: list[Output]) -> None:
        tokens, logprobs = drawn.draws.result()
        for row, (job, token) in enumerate(zip(drawn.jobs, tokens, strict=True)):
            job.row = None
            if token < 0:
                outputs.append(self._overflowed(job))
            else:
                outputs.append(Output(job, self._append(job, token, logprobs.get(row))))

    def _overflowed(self, job: Job) -> Output:
        self.scheduler.remove(job)
        # A weight of 0 does not stop NaN, so earlier tokens' blocks may be spoiled too.
        self.pool.truncate(job.table, 0)
        dtype = str(self.model.kernels.dtype).removeprefix("torch.")
        cause = f"the model's logits are not finite: it overflows {dtype}, or a weight is damaged"
        logger.error("A sequence has failed, as %s", cause)
        return Output(job, Unavailable(cause))

    def _launch(self, chunks: list[Chunk], drawn: Tensor | None = None) -> _Pass:
        return _Pass(chunks, self._forward(chunks, drawn), mark(self.model.kernels.device))

    def _forward(self, chunks: list[Chunk], drawn: Tensor | None) -> Tensor:
        if not (chunks := [chunk for chunk in chunks if chunk.start < chunk.end]):
            return torch.empty(0)
        host = lay_out(chunks, self.pool)
        embeddings = self.encoder.gather(chunks, host.token_ids) if self.encoder else None
        # A graph looks up every token, so it cannot take those of an image.
        graphs = self.graphs if embeddings is None else None
        if graphs and (hidden := graphs.run(host, drawn)) is not None:
            return hidden
        token_ids, batch = to_device(host, self.model.kernels.device, drawn)
        batch.embeddings = embeddings
        return self.model.forward(token_ids, batch, self.caches)

    def _score_prompt(self, job: Job, hidden: Tensor, start: int) -> None:
        """The row of position p, counted from `start`, scores token p + 1."""
        count = job.request.sampling.prompt_logprobs or 0
        stride = max(1, _SCORED_LOGITS // self.model.config.vocab_size)
        stop = min(start + len(hidden), job.prompt_len - 1)
        # After a preemption, the first rows were scored before.
        for first in range(len(job.prompt_logprobs) - 1, stop, stride):
            last = min(first + stride, stop)
            logits = self.model.logits(hidden[first - start : last - start])
            targets = job.table.tokens[first + 1 : last + 1].tolist()
            job.prompt_logprobs += score(logits, targets, [count] * len(targets))

    def _append(self, job: Job, token: int, logprobs: PositionLogprobs | None) -> TokenDelta:
        tokens, state = job.table.tokens, job.sampling
        first = len(tokens) == job.prompt_len + 1
        wanted = len(tokens) <= job.max_len  # Only `max_tokens=0` wants no token.
        stopped = wanted and state.stops_at(token)
        if wanted and not stopped:
            state.advance(token)
        tokens[-1] = token
        finish: FinishReason | None = None
        if stopped or len(tokens) >= job.max_len:
            finish = "stop" if stopped else "length"
            self.scheduler.remove(job)
        return TokenDelta(
            token_ids=[token] if wanted else [],
            finish_reason=finish,
            stop_reason=token if stopped and token in state.params.stop_token_ids else None,
            logprobs=[logprobs] if logprobs and wanted else None,
            cached_tokens=job.cached_tokens if first else None,
            prompt_logprobs=job.prompt_logprobs if first and job.prompt_logprobs else None,
        )


def _open_grammars(
    vocabulary: TokenizerInfo, size: int, ends: list[int], limits: Limits
) -> GrammarCompiler | None:
    try:
        return GrammarCompiler(vocabulary.tokenizer_json, size, ends, limits)
    except ValueError as error:
        logger.warning("Constrained output is off: llguidance cannot read the tokenizer: %s", error)
    except OSError as error:
        logger.warning("Constrained output is off: its process does not start: %s", error)
    return None
