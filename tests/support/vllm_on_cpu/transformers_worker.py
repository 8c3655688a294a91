"""A vLLM worker that runs the model with transformers, so that vLLM's own wheel serves on a CPU.

vLLM's HTTP server, renderer, scheduler, block manager, grammars and KV events are the real ones.
Only the forward pass and the sampler are replaced. Temperature, seeds, `logit_bias`, `min_tokens`,
grammar masks and logprobs work, and so do SmolVLM's images, from the pixels that vLLM prepared.
Other sampling settings and adapters are accepted, and have no effect on the output.

This runs in vLLM's environment, not in ours.
"""

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, DynamicCache
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.outputs import LogprobsLists, LogprobsTensors, ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

MOST_LOGPROBS = 20


class Sequence:
    def __init__(self, ids, params, images):
        self.ids, self.params, self.cache = list(ids), params, DynamicCache()
        self.images = images
        self.prompt_length = len(self.ids)
        self.random = torch.Generator()
        self.random.seed() if params.seed is None else self.random.manual_seed(params.seed)

    def sample(self, logits, mask):
        params, logits = self.params, logits.clone()
        for token, bias in (params.logit_bias or {}).items():
            logits[token] += bias
        if len(self.ids) - self.prompt_length < params.min_tokens:
            logits[list(params.all_stop_token_ids)] = -torch.inf
        if mask is not None:
            allowed = np.unpackbits(mask.view(np.uint8), bitorder="little")[: len(logits)]
            logits[torch.from_numpy(allowed == 0)] = -torch.inf
        if not params.temperature:
            return int(logits.argmax())
        chances = (logits / params.temperature).softmax(-1)
        return int(torch.multinomial(chances, 1, generator=self.random))


def ranked(logits, tokens, count=MOST_LOGPROBS):
    """For each position: the token and then the best ones, their logprobs, and the token's rank."""
    logprobs, tokens = logits.log_softmax(-1), torch.tensor(tokens, dtype=torch.long)[:, None]
    ids = torch.cat([tokens, logprobs.topk(count).indices], -1)
    return ids, logprobs.gather(-1, ids), (logprobs >= logprobs.gather(-1, tokens)).sum(-1)


class Worker(WorkerBase):
    def init_device(self):
        torch.set_num_threads(1)
        self.sequences, self.adapters = {}, set()
        # By vLLM's identifier, as in its own caches. It sends no pixels for blocks that it has
        # cached, and here those are computed again.
        self.pixels, self.embeddings = {}, {}

    def load_model(self, **_):
        vision = self.model_config.is_multimodal_model
        kind = AutoModelForImageTextToText if vision else AutoModelForCausalLM
        self.model = kind.from_pretrained(self.model_config.model, dtype=torch.float32)

    def get_kv_cache_layer_configs(self):
        size = self.cache_config.block_size
        spec = AttentionSpec(block_size=size, num_kv_heads=1, head_size=8, dtype=torch.float32)
        return {"layers.0.attention": FullAttentionManager.layer_config(spec)}

    def get_supported_kv_cache_layouts(self):
        return ["LBNHC"]

    def determine_available_memory(self):
        return 16 << 20  # 262,144 tokens. --num-gpu-blocks-override sets another size.

    def initialize_from_config(self, config):
        pass

    def compile_or_warm_up_model(self):
        return CompilationTimes(0.0, 0.0)

    def get_supported_tasks(self):
        return ("generate",)

    def reset_encoder_cache(self):
        pass

    def add_lora(self, request):
        self.adapters.add(request.lora_int_id)
        return True

    def remove_lora(self, number):
        self.adapters.discard(number)
        return True

    def list_loras(self):
        return self.adapters

    def execute_model(self, step):
        for name in step.finished_req_ids:
            self.sequences.pop(name, None)
        running = step.scheduled_cached_reqs
        done = dict(zip(running.req_ids, running.num_computed_tokens, strict=True))
        for new in step.scheduled_new_reqs:
            images = new.mm_features
            self.sequences[new.req_id] = Sequence(
                new.prefill_token_ids, new.sampling_params, images
            )
            self.pixels |= {image.identifier: image.data for image in images if image.data}
            done[new.req_id] = new.num_computed_tokens
        self.ends = {name: done[name] + count for name, count in step.num_scheduled_tokens.items()}
        return None if self.ends else ModelRunnerOutput(req_ids=[])

    def logits(self, name, sequence, keep):
        """Runs the tokens that its cache lacks. `keep` counts the last positions, and 0 is all."""
        done = sequence.cache.get_seq_length()
        inputs = self.model.get_input_embeddings()(torch.tensor(sequence.ids[done:]))
        for image in sequence.images:
            place = image.mm_position
            at = torch.arange(place.offset, place.offset + place.length) - done
            at = at if place.is_embed is None else at[place.is_embed]
            if at[-1] >= 0:
                inputs[at[at >= 0]] = self.embed(image.identifier)[at >= 0]
        cache = sequence.cache
        output = self.model(inputs_embeds=inputs[None], past_key_values=cache, logits_to_keep=keep)
        return output.logits[0]

    def embed(self, identifier):
        if identifier not in self.embeddings:
            data = self.pixels[identifier].get_data()
            pixels, mask = data["pixel_values"], data["pixel_attention_mask"]
            if pixels.dtype == torch.uint8:  # vLLM has left the scaling to the device.
                pixels = pixels / 127.5 - 1
            found = self.model.get_image_features(pixels[None], mask[None]).pooler_output
            self.embeddings[identifier] = torch.cat(list(found))
        return self.embeddings[identifier]

    @torch.inference_mode()
    def sample_tokens(self, grammar):
        masks = {}
        if grammar:
            names = grammar.structured_output_request_ids
            masks = dict(zip(names, grammar.grammar_bitmask, strict=False))
        sampled, rows, of_prompts = [], [], {}
        for name, end in self.ends.items():
            sequence = self.sequences[name]
            if end < len(sequence.ids):  # A part of the prompt, which is run with its last part.
                sampled.append([])
                rows.append(ranked(torch.zeros(1, MOST_LOGPROBS), [0]))
                continue
            count = sequence.params.prompt_logprobs
            scores_prompt = not sequence.cache.get_seq_length() and count is not None
            logits = self.logits(name, sequence, keep=0 if scores_prompt else 1)
            if scores_prompt:
                of_prompts[name] = LogprobsTensors(*ranked(logits[:-1], sequence.ids[1:], count))
            sequence.ids.append(sequence.sample(logits[-1], masks.get(name)))
            sampled.append(sequence.ids[-1:])
            rows.append(ranked(logits[-1:], sequence.ids[-1:]))
        columns = (torch.cat(column).numpy() for column in zip(*rows, strict=True))
        return ModelRunnerOutput(
            req_ids=list(self.ends),
            sampled_token_ids=sampled,
            logprobs=LogprobsLists(*columns),
            prompt_logprobs_dict=of_prompts,
        )
