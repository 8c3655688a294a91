"""`transformers_worker`, with the adapter that vLLM's scheduler names for each request."""

import contextlib
import json
from pathlib import Path

import transformers_worker
from safetensors.torch import load_file


class Worker(transformers_worker.Worker):
    def init_device(self):
        super().init_device()
        self.folders = {}

    def execute_model(self, step):
        for name in step.finished_req_ids:
            self.folders.pop(name, None)
        for new in step.scheduled_new_reqs:
            if new.lora_request is not None:
                self.folders[new.req_id] = Path(new.lora_request.lora_path)
        return super().execute_model(step)

    def logits(self, name, sequence, keep):
        with contextlib.ExitStack() as hooks:
            for layer, update in updates(self.folders[name]) if name in self.folders else ():
                hooks.enter_context(self.model.get_submodule(layer).register_forward_hook(update))
            return super().logits(name, sequence, keep)


def updates(folder):
    config = json.loads((folder / "adapter_config.json").read_text())
    weights = load_file(folder / "adapter_model.safetensors")
    scale = config["lora_alpha"] / config["r"]
    for key, down in weights.items():
        if key.endswith(".lora_A.weight"):
            up = scale * weights[key.replace("lora_A", "lora_B")]
            layer = key.removeprefix("base_model.model.").removesuffix(".lora_A.weight")
            yield layer, lambda _, x, y, down=down, up=up: y + x[0] @ down.T @ up.T
