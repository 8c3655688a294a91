import torch
import torch.nn.functional as F

from render_serve.kernels import reference
from render_serve.kernels.batches import make_batch


def test_attention_in_pieces_equals_torchs_own(monkeypatch):
    monkeypatch.setattr(reference, "_SCORES_AT_ONCE", 600)
    kernels = reference.TorchKernels(torch.device("cpu"), torch.float32)
    torch.manual_seed(0)
    q, k, v = torch.randn(20, 8, 8).split([4, 2, 2], 1)
    cache, batch = kernels.new_cache(3, 8, 2, 8), make_batch([(0, 20)], [[2, 0, 1]], 8)
    no_rotation = torch.cat([torch.ones(20, 4), torch.zeros(20, 4)], 1)
    kernels.rope_and_cache(q, k, v, no_rotation, cache, batch)
    by_head = (x.transpose(0, 1) for x in (q, k, v))
    expected = F.scaled_dot_product_attention(*by_head, is_causal=True, scale=0.3, enable_gqa=True)
    torch.testing.assert_close(kernels.attention(q, cache, batch, 0.3), expected.transpose(0, 1))
