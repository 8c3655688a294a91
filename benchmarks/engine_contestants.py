"""One contestant of engine_compare.py, in a process of its own.

Each line on stdin is {"prompts": [[ID, ...], ...], "steps": N}, with prompts of one length. The
reply has the greedy "tokens" of each step, and the "times" at which the steps ended.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np


def render_serve(folder, threads, quantization=None):
    from render_serve.engine_worker.core.loading import load_engine
    from render_serve.engine_worker.engine_options import EngineOptions
    from render_serve.protocol.engine import SamplingParams, TokenRequest

    options = EngineOptions(
        device="cpu", dtype="bfloat16", kernels="cpu", threads=threads, quantization=quantization
    )
    engine = load_engine(Path(folder), options)
    engine.scheduler.timer = None  # As in the peers, a step takes the whole batch, however slow.

    def generate(prompts, steps, report):
        sampling = SamplingParams(max_tokens=steps, temperature=0, ignore_eos=True)
        salt = str(time.time_ns())  # No prompt may come from the prefix cache.
        for i, ids in enumerate(np.array(prompts, np.uint32)):
            engine.add(
                TokenRequest(request_id=str(i), token_ids=ids, sampling=sampling, cache_salt=salt)
            )
        while engine.busy:
            report([delta.token_ids[0] for _, delta in engine.step()])

    return generate


def transformers(folder, threads):
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(threads)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    model.generation_config.eos_token_id = None

    def generate(prompts, steps, report):
        def after_step(ids, scores, **_):
            report(ids[:, -1].tolist())
            return torch.zeros(len(ids), dtype=torch.bool)

        ids = torch.tensor(prompts)
        settings = {"max_new_tokens": steps, "do_sample": False, "stopping_criteria": [after_step]}
        model.generate(ids, attention_mask=torch.ones_like(ids), **settings)

    return generate


def llama_cpp(path, threads):
    import llama_cpp as lib

    lib.llama_backend_init()
    if b"AVX2 = 1" not in (build := lib.llama_print_system_info()):
        raise SystemExit(f"this llama.cpp was not built for this CPU: {build.decode()}")
    model = lib.llama_model_load_from_file(path.encode(), lib.llama_model_default_params())
    vocabulary = lib.llama_vocab_n_tokens(lib.llama_model_get_vocab(model))
    batch, contexts = lib.llama_batch_init(512, 0, 1), {}

    def context_for(sequences, flash_attention):
        if (key := (sequences, flash_attention)) not in contexts:
            params = lib.llama_context_default_params()
            params.n_threads = params.n_threads_batch = threads
            params.n_seq_max, params.n_ctx = sequences, max(1024, 256 * sequences)
            params.flash_attn_type = flash_attention
            contexts[key] = lib.llama_init_from_model(model, params)
        return contexts[key]

    def generate(prompts, steps, report, flash_attention):
        context = context_for(len(prompts), flash_attention)
        lib.llama_memory_clear(lib.llama_get_memory(context), False)
        pending, start = prompts, 0
        for _ in range(steps):
            count = len(pending[0])
            batch.n_tokens = len(pending) * count
            for sequence, ids in enumerate(pending):
                for offset, id_ in enumerate(ids):
                    i = sequence * count + offset
                    batch.token[i], batch.pos[i], batch.logits[i] = (
                        id_,
                        start + offset,
                        offset == count - 1,
                    )
                    batch.n_seq_id[i], batch.seq_id[i][0] = 1, sequence
            if status := lib.llama_decode(context, batch):
                raise SystemExit(f"llama_decode returned {status}")
            logits = np.ctypeslib.as_array(
                lib.llama_get_logits(context), (len(prompts), vocabulary)
            )
            report(tokens := logits.argmax(1).tolist())
            pending, start = [[token] for token in tokens], start + count

    return generate


def timed(generate, request, clock):
    reply, began = {"tokens": [], "times": []}, clock()

    def report(tokens):
        reply["times"].append(clock() - began)
        reply["tokens"].append(tokens)

    generate(report=report, **request)
    return reply


if __name__ == "__main__":
    name, path, threads, *options = sys.argv[1:]
    contestants = {f.__name__: f for f in (render_serve, transformers, llama_cpp)}
    generate = contestants[name](path, int(threads), *options)
    clock = time.process_time if int(threads) == 1 else time.perf_counter
    for line in sys.stdin:
        print(json.dumps(timed(generate, json.loads(line), clock)), flush=True)
