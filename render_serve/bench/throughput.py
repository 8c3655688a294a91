"""Times the whole engine: scheduling, the model, sampling and, if asked, text on both ends."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import cycle

import numpy as np

from render_serve.bench.throughput_options import ThroughputOptions
from render_serve.engine_worker.core.engine import Engine
from render_serve.pipeline.renderer import Renderer
from render_serve.protocol.engine import SamplingParams, TokenRequest
from render_serve.protocol.errors import ServeError, SetupError
from render_serve.protocol.rendered import TokenIds
from render_serve.reply.detokenizer import Detokenizer, Vocabulary


@dataclass(frozen=True, slots=True)
class Throughput:
    """A step that works on any prompt counts as prefill. The others are decode."""

    prompt_tokens: int
    output_tokens: int
    output_characters: int
    seconds: float
    tokenize_seconds: float
    detokenize_seconds: float
    prefill_tokens_per_second: float
    decode_tokens_per_second: float | None  # None if nothing was left to decode.
    output_tokens_per_second: float


def measure(
    engine: Engine,
    options: ThroughputOptions,
    renderer: Renderer | None,
    seed: int,
    clock: Callable[[], float] = time.perf_counter,
) -> Throughput:
    """One run. Give each its own `seed`, or the prefix cache will serve the prompts."""
    if options.input_len + options.output_len > engine.max_model_len:
        raise SetupError(
            f"--input-len and --output-len add up to more than the {engine.max_model_len} "
            "tokens that a sequence may hold"
        )
    size = engine.model.config.vocab_size
    size = min(size, renderer.tokenizer.vocab_size) if renderer else size
    shape = (options.num_prompts, options.input_len)
    prompts: Sequence[TokenIds] = list(
        np.random.default_rng(seed).integers(0, size, shape, np.uint32)
    )
    texts, readers = [], {}
    if renderer and options.tokenize:
        texts = [renderer.tokenizer.decode(prompt.tolist()) for prompt in prompts]
    if renderer and options.detokenize:
        vocabulary = Vocabulary(renderer.tokenizer)
        readers = {str(i): Detokenizer(vocabulary, False, {}) for i in range(len(prompts))}
    sampling = SamplingParams(
        max_tokens=options.output_len, temperature=options.temperature, ignore_eos=True
    )

    began = clock()
    if renderer and texts:
        prompts = [renderer.encoder.encode(text).ids[: options.input_len] for text in texts]
    tokenize_seconds = clock() - began if texts else 0.0
    adapters = cycle(engine.model.adapters)
    prompting = {
        engine.add(
            TokenRequest(
                request_id=str(i), token_ids=prompt, sampling=sampling, adapter=next(adapters, None)
            )
        )
        for i, prompt in enumerate(prompts)
    }
    generated = decoded = characters = 0
    decode_seconds = detokenize_seconds = 0.0
    while engine.busy:
        step_began, unanswered, tokens = clock(), len(prompting), 0
        for job, delta in engine.step():
            if isinstance(delta, ServeError):
                raise delta
            prompting.discard(job)
            tokens += len(delta.token_ids)
            if reader := readers.get(job.request.request_id):
                before = clock()
                characters += sum(len(reader.step(token)) for token in delta.token_ids)
                detokenize_seconds += clock() - before
        generated += tokens
        if len(prompting) == unanswered and prompting.isdisjoint(engine.scheduler.running):
            decoded += tokens
            decode_seconds += clock() - step_began
    seconds, prompt_tokens = clock() - began, sum(map(len, prompts))
    return Throughput(
        prompt_tokens=prompt_tokens,
        output_tokens=generated,
        output_characters=characters,
        seconds=seconds,
        tokenize_seconds=tokenize_seconds,
        detokenize_seconds=detokenize_seconds,
        prefill_tokens_per_second=prompt_tokens / (seconds - decode_seconds),
        decode_tokens_per_second=decoded / decode_seconds if decoded else None,
        output_tokens_per_second=generated / seconds,
    )


def describe(run: Throughput) -> str:
    lines = [
        f"{run.prompt_tokens} tokens in and {run.output_tokens} out, in {run.seconds:.3f} s",
        f"prefill     {run.prefill_tokens_per_second:10.1f} tokens/s",
    ]
    if run.decode_tokens_per_second is not None:
        lines.append(f"decode      {run.decode_tokens_per_second:10.1f} tokens/s")
    lines.append(f"overall     {run.output_tokens_per_second:10.1f} output tokens/s")
    for label, spent in (
        ("tokenize", run.tokenize_seconds),
        ("detokenize", run.detokenize_seconds),
    ):
        if spent:
            lines.append(f"{label:12}{spent * 1e3:10.2f} ms, {spent / run.seconds:.2%} of the run")
    return "\n".join(lines)
