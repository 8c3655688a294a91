"""`transformers_worker` with no model, for a made-up folder. It writes the token 0, over and over.

This runs in vLLM's environment, not in ours.
"""

import torch
import transformers_worker


class Worker(transformers_worker.Worker):
    def load_model(self, **_):
        pass

    def logits(self, name, sequence, keep):
        return torch.zeros(1, self.model_config.get_vocab_size())
