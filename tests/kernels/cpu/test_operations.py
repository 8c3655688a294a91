"""Each C operation against the float32 reference, on shapes that fit no vector or tile."""

import random
from itertools import pairwise

import pytest
import torch

from render_serve.kernels.batches import make_batch
from render_serve.kernels.interface import Experts, Lora, Routing
from render_serve.kernels.reference import TorchKernels

REFERENCE = TorchKernels(torch.device("cpu"), torch.float32)
SIZES = [1, 2, 7, 16, 31, 33, 64, 65, 130, 577]
TOKENS = [1, 2, 3, 4, 5, 6, 7, 16, 25, 193, 400]


def seeds(count):
    for seed in range(count):
        torch.manual_seed(seed)
        yield random.Random(seed)


def numbers(*shape, scale=1.0):
    """Exact in bfloat16, so that only a kernel's inner rounding is left to allow for."""
    return (torch.randn(shape) * scale).bfloat16().float()


def strided(*shape):
    return numbers(shape[0], 2, *shape[1:])[:, 1]


def check(got, expected, tolerance=2e-5):
    torch.testing.assert_close(got, expected, atol=tolerance, rtol=tolerance)


def rounding(cpu):
    return 2e-2 if cpu.dtype is torch.bfloat16 else 2e-5


def test_linear(cpu):
    for pick in seeds(40):
        inputs, outputs = pick.choice(SIZES), pick.choice(SIZES)
        x = strided(pick.choice(TOKENS), inputs)
        weight = numbers(outputs, inputs, scale=inputs**-0.5)
        bias = pick.choice([None, numbers(outputs)])
        ours, theirs = cpu.pack_linear(weight, bias), REFERENCE.pack_linear(weight, bias)
        check(cpu.linear(x, ours), REFERENCE.linear(x, theirs))
        x = x * pick.choice([1, 4])
        check(cpu.gelu_linear(x, ours), REFERENCE.gelu_linear(x, theirs))


def test_gated_linear(cpu):
    for pick in seeds(25):
        inputs, width = pick.choice(SIZES), pick.choice(SIZES)
        x = strided(pick.choice(TOKENS), inputs)
        weight = numbers(2 * width, inputs, scale=inputs**-0.5)
        bias = pick.choice([None, numbers(2 * width)])
        got = cpu.gated_linear(x, cpu.pack_gated(weight, bias))
        check(got, REFERENCE.gated_linear(x, REFERENCE.pack_gated(weight, bias)))


def test_embed_reads_back_a_weight_packed_in_several_pieces(cpu):
    weight = numbers(4099, 577)
    ids = torch.randperm(len(weight)).int()
    assert torch.equal(cpu.embed(ids, cpu.pack_linear(weight.bfloat16()), 12), weight[ids] * 12)


def test_negative_ids_take_the_given_embeddings_unscaled(cpu):
    weight, batch = numbers(9, 33), make_batch([(0, 4)], [[0]], 16)
    batch.embeddings = given = torch.randn(3, 33)
    ids = torch.tensor([~2, 8, ~0, 0]).int()
    expected = torch.stack([given[2], weight[8] * 2, given[0], weight[0] * 2])
    for kernels in (cpu, REFERENCE):
        assert torch.equal(kernels.embed(ids, kernels.pack_linear(weight), 2, batch), expected)
    with pytest.raises(IndexError, match="vocabulary"):
        cpu.embed(ids - 1, cpu.pack_linear(weight), 2, batch)


def test_norms(cpu):
    for pick in seeds(20):
        tokens, width = pick.choice(TOKENS), pick.choice(SIZES)
        weight, heads = numbers(width), strided(tokens, 3, width)
        check(cpu.rms_norm(heads, weight, 1e-3), REFERENCE.rms_norm(heads, weight, 1e-3))
        x, ours = strided(tokens, width), numbers(tokens, width)
        theirs = ours.clone()
        got = cpu.add_rms_norm(x, ours, weight, 1e-5, 0.25)
        check(got, REFERENCE.add_rms_norm(x, theirs, weight, 1e-5, 0.25))
        check(ours, theirs)
        x, rest = x + pick.choice([0, 30]), (weight, numbers(width), 0.1)
        check(cpu.add_layer_norm(x, ours, *rest), REFERENCE.add_layer_norm(x, theirs, *rest), 1e-4)
        check(ours, theirs)


def test_swiglu_holds_far_from_zero(cpu):
    for pick in seeds(10):
        x = strided(pick.choice(TOKENS), 2 * pick.choice(SIZES)) * pick.choice([1, 30, 1000])
        check(cpu.swiglu(x), REFERENCE.swiglu(x))


def decode_batch(tokens, pick):
    spans = [pick.choice([(0, 1), (0, 1), (0, 0)]) for _ in range(tokens)]
    return make_batch(spans, [[0]] * tokens, 16)


def test_route(cpu):
    for pick in seeds(30):
        tokens, experts = pick.choice(TOKENS), pick.choice([1, 4, 7, 32, 130])
        routing = Routing(
            top_k=pick.randint(1, min(experts, 8)),
            scoring=pick.choice(["softmax", "sigmoid"]),
            renormalize=pick.random() < 0.5,
            bias=pick.choice([None, torch.randn(experts) / 10]),
        )
        inputs = torch.randn(tokens, experts), routing, decode_batch(tokens, pick)
        check(cpu.route(*inputs), REFERENCE.route(*inputs))


def test_moe(cpu):
    for pick in seeds(30):
        tokens, count = pick.choice(TOKENS), pick.choice([1, 3, 8])
        hidden, width = pick.choice(SIZES[:-1]), pick.choice(SIZES[:-1])
        tensors = [
            numbers(count, 2 * width, hidden, scale=hidden**-0.5),
            numbers(count, hidden, width, scale=width**-0.5 / 2),
        ]
        limit = pick.choice([None, 1.5])
        if pick.random() < 0.5:
            tensors += [numbers(count, 2 * width), numbers(count, hidden)]
        experts = Experts(*tensors, swiglu_limit=limit)
        ones = [Experts(*(t[i : i + 1] for t in tensors), swiglu_limit=limit) for i in range(count)]
        routing, batch = Routing(pick.randint(1, count)), decode_batch(tokens, pick)
        routed = REFERENCE.route(torch.randn(tokens, count), routing, batch)
        x = strided(tokens, hidden)
        got = cpu.moe(x, cpu.pack_experts(experts), *routed)
        check(got, REFERENCE.moe(x, experts, *routed), rounding(cpu))
        assert torch.equal(got, cpu.moe(x, cpu.stack_experts(count, ones.__getitem__), *routed))


def random_lora(pick, inputs, sizes):
    """Four adapters. Each projection has a rank of its own, which may be 0."""
    ranks = torch.tensor([pick.choices([0, 0, 1, 3, 8, 18, 33], k=len(sizes)) for _ in range(4)])
    used = torch.arange(33) < ranks[..., None]
    down = numbers(4, len(sizes), 33, inputs, scale=inputs**-0.5) * used[..., None]
    up = numbers(4, sum(sizes), 33, scale=0.1) * used.repeat_interleave(torch.tensor(sizes), 1)
    return Lora(down, up, ranks.amax(1).int(), sizes)


def adapter_batch(adapters):
    batch = make_batch([(0, len(adapters))], [[0]], len(adapters))
    batch.adapters = torch.tensor(adapters, dtype=torch.int32)
    return batch


def test_lora_matches_the_reference_and_each_token_alone(cpu):
    # Leaves NaN in the scratch memory.
    stale = cpu.pack_lora(Lora(numbers(4, 1, 1, 640), numbers(4, 1, 1), torch.ones(4).int(), (1,)))
    for pick in seeds(25):
        tokens, inputs = pick.choice(TOKENS), pick.choice(SIZES)
        sizes = tuple(pick.choices(SIZES, k=pick.randint(1, 3)))
        lora, adapters = random_lora(pick, inputs, sizes), pick.choices(range(-1, 4), k=tokens)
        x, before = strided(tokens, inputs), numbers(tokens, sum(sizes))
        packed, batch = cpu.pack_lora(lora), adapter_batch(adapters)
        cpu.add_lora(torch.zeros(tokens, 1), torch.full((tokens, 640), torch.nan), stale, batch)
        cpu.add_lora(got := before.clone(), x, packed, batch)
        check(got, REFERENCE.add_lora(before.clone(), x, lora, batch), rounding(cpu))
        assert torch.equal(got[batch.adapters < 0], before[batch.adapters < 0])
        for i in pick.choices(range(tokens), k=3):
            one = slice(i, i + 1)
            alone = cpu.add_lora(before[one].clone(), x[one], packed, adapter_batch(adapters[one]))
            assert torch.equal(alone, got[one])


def test_one_recording_serves_any_adapters(fastest):
    (pick,) = seeds(1)
    table, layer = fastest.pack_linear(numbers(9, 33)), fastest.pack_linear(numbers(23, 33))
    lora = fastest.pack_lora(random_lora(pick, 33, (16, 7)))

    def forward(ids, batch, caches):
        x = fastest.embed(ids, table)
        return fastest.add_lora(fastest.linear(x, layer), x, lora, batch)

    replay, ids = fastest.fuse(forward), torch.tensor([3, 3, 8]).int()
    batches = [make_batch([(0, 3)], [[0]], 16), *map(adapter_batch, ([0, 1, -1], [3, 2, 2]))]
    results = [replay(ids, batch, []) for batch in batches]
    assert all(map(torch.equal, results, (forward(ids, batch, []) for batch in batches)))
    assert not any(map(torch.equal, results, results[1:]))
    with pytest.raises(IndexError, match="adapter"):
        replay(ids, adapter_batch([0, 4, 0]), [])


def test_rope_cache_and_attention(cpu):
    for pick in seeds(40):
        kv_heads, size = pick.choice([1, 2, 3]), pick.choice([2, 8, 16, 40, 64, 80, 128, 256])
        heads = kv_heads * pick.choice([1, 2, 3, 7] if size > 16 else [4, 50])
        block_size = pick.choice([1, 3, 8, 16, 16, 16, 32, 48])
        lengths = [pick.choice([0, 1, 2, 17, 64, 255, 257, 530]) for _ in range(pick.randint(1, 3))]
        needs = [-(-length // block_size) for length in lengths]
        blocks = pick.sample(range(sum(needs) + 1), sum(needs))
        tables = [[blocks.pop() for _ in range(need)] for need in needs]
        angles = torch.randn(530, size // 2)
        cos_sin = torch.cat([angles.cos(), angles.sin()], 1)
        options = size**-0.5, pick.choice([None, 1, 9, 300]), pick.choice([None, numbers(heads)])
        options += (options[1] is not None or pick.random() < 0.3,)  # Causal or not.
        shape = sum(needs) + 1, block_size, kv_heads, size
        ours, theirs = cpu.new_cache(*shape), REFERENCE.new_cache(*shape)
        for stale in (ours.keys, ours.values):
            stale.fill_(torch.nan)
        cuts = [max(0, length - pick.choice([1, 1, 5, 70])) for length in lengths]
        for spans in ([(0, cut) for cut in cuts], list(zip(cuts, lengths, strict=True))):
            batch = make_batch(spans, tables, block_size)
            qkv = numbers(len(batch.slots), heads + 2 * kv_heads, size)
            qkv = qkv.split([heads, kv_heads, kv_heads], 1)
            q = cpu.rope_and_cache(*qkv, cos_sin, ours, batch)
            check(q, REFERENCE.rope_and_cache(*qkv, cos_sin, theirs, batch))
            got = cpu.attention(q, ours, batch, *options)
            check(got, REFERENCE.attention(q, theirs, batch, *options), rounding(cpu))


def test_a_sliding_cache_never_shows_the_blocks_it_gave_away(cpu):
    """Block 0 stands for them, and holds NaN. The step is recorded once and replayed."""
    for pick in seeds(12):
        size, window = pick.choice([8, 64]), pick.choice([1, 9, 40, 290])
        block_size = pick.choice([1, 3, 8, 16, 24, 32])
        blocks = -(-600 // block_size)
        whole = cpu.new_cache(2 * blocks, block_size, 2, size)
        sliding = cpu.new_cache(blocks + 1, block_size, 2, size)._replace(slides=True)
        for stale in (sliding.keys, sliding.values):
            stale.fill_(torch.nan)
        table, cos_sin = cpu.pack_linear(numbers(600, 8 * size)), numbers(600, size)

        def forward(ids, batch, caches, table=table, cos_sin=cos_sin, window=window):
            qkv = cpu.embed(ids, table).view(len(ids), 8, -1).split([4, 2, 2], 1)
            q = cpu.rope_and_cache(*qkv, cos_sin, caches[0], batch)
            return cpu.attention(q, caches[0], batch, 0.1, window)

        replay, own = cpu.fuse(forward), pick.sample(range(1, blocks + 1), blocks)
        cuts = sorted(pick.sample(range(1, 599), 4))
        for span in pairwise([0, *cuts, cuts[-1] + 1, 600]):
            gone = max(0, span[0] - window + 1) // block_size
            batch = make_batch([span], [range(blocks, 2 * blocks)], block_size)
            kept = make_batch([span], [[0] * gone + own[gone:]], block_size)
            batch.window_slots, batch.window_tables = kept.slots, kept.block_tables
            got = replay(batch.positions, batch, [sliding])
            assert torch.equal(got, forward(batch.positions, batch, [whole]))


def test_no_tokens_give_no_rows(fastest):
    assert fastest.linear(numbers(0, 8), fastest.pack_linear(numbers(5, 8))).shape == (0, 5)


def test_indices_out_of_range_raise_instead_of_touching_memory(fastest):
    table, cache = fastest.pack_linear(numbers(5, 8)), fastest.new_cache(2, 16, 1, 8)
    x, cos_sin = numbers(1, 1, 8), numbers(4, 8)
    for bad in (-1, 5):
        with pytest.raises(IndexError, match="vocabulary"):
            fastest.embed(torch.tensor([bad]), table)
    with pytest.raises(IndexError, match="position"):
        fastest.rope_and_cache(x, x, x, cos_sin, cache, make_batch([(4, 5)], [[0]], 16))
    with pytest.raises(IndexError, match="KV cache"):
        fastest.rope_and_cache(x, x, x, cos_sin, cache, make_batch([(0, 1)], [[2]], 16))
    with pytest.raises(IndexError, match="KV cache"):
        fastest.attention(x, cache, make_batch([(16, 17)], [[2, 0]], 16), 1.0)
    with pytest.raises(ValueError, match="disagree"):
        fastest.attention(x, cache, make_batch([(20, 21)], [[0]], 32), 1.0)
    experts = fastest.pack_experts(Experts(numbers(2, 4, 8), numbers(2, 8, 2)))
    with pytest.raises(IndexError, match="expert"):
        fastest.moe(x[0], experts, torch.ones(1, 1), torch.tensor([[2]]).int())


def test_wrong_shapes_and_dtypes_raise(fastest):
    with pytest.raises(ValueError, match="rows of shape"):
        fastest.linear(numbers(1, 7), fastest.pack_linear(numbers(5, 8)))
    with pytest.raises(ValueError, match="float32"):
        fastest.rms_norm(numbers(1, 8), numbers(8).bfloat16(), 1e-5)


def test_a_cache_that_cannot_fit_is_a_memory_error(fastest):
    with pytest.raises(MemoryError, match="MiB"):
        fastest.new_cache(1 << 44, 16, 8, 128)
