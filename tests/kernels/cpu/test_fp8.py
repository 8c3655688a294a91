"""Products with 8-bit weights, against the float32 reference."""

import pytest
import torch

from render_serve.kernels.cpu.backend import CpuKernels
from render_serve.kernels.fp8 import Fp8
from render_serve.kernels.interface import Experts, Routing
from tests.kernels.cpu.test_operations import (
    REFERENCE,
    SIZES,
    TOKENS,
    check,
    decode_batch,
    numbers,
    rounding,
    seeds,
    strided,
)

GROUPS = [0, 0, 32, 96, 128, 160, 256]
FINITE = torch.tensor([byte for byte in range(256) if byte % 128 != 127], dtype=torch.uint8)


def random_fp8(*shape, group):
    values = FINITE[torch.randint(len(FINITE), shape)].view(torch.float8_e4m3fn)
    groups = -(-shape[-1] // group) if group else 1
    return Fp8(values, (torch.rand(*shape[:-1], groups) + 0.5) * shape[-1] ** -0.5 / 200, group)


@pytest.mark.parametrize("tokens", [1, 2, 254])
def test_every_finite_value_is_exact_in_every_lane(cpu, tokens):
    values = torch.stack([FINITE.roll(row) for row in range(254)]).view(torch.float8_e4m3fn)
    layer = cpu.pack_linear(Fp8(values, torch.ones(254, 1)))
    got = torch.cat([cpu.linear(x, layer) for x in torch.eye(254).split(tokens)])
    assert torch.equal(got, values.float().T)


def test_linear_and_gated_match_the_reference_and_any_other_batch(cpu):
    alone = CpuKernels(cpu.device, cpu.dtype, 1, cpu.isa)
    for pick in seeds(30):
        inputs, outputs = pick.choice([*SIZES, 384, 577]), 2 * pick.choice(SIZES[:-1])
        weight = random_fp8(outputs, inputs, group=pick.choice(GROUPS))
        x, bias = strided(pick.choice(TOKENS), inputs), pick.choice([None, numbers(outputs)])
        pack, run = pick.choice([("pack_linear", "linear"), ("pack_gated", "gated_linear")])
        ours, theirs = (getattr(kernels, pack)(weight, bias) for kernels in (cpu, REFERENCE))
        got = getattr(cpu, run)(x, ours)
        check(got, getattr(REFERENCE, run)(x, theirs))
        for count in range(1, 8):
            assert torch.equal(getattr(alone, run)(x[-count:], ours), got[-count:])


def test_moe(cpu):
    for pick in seeds(15):
        tokens, count, group = pick.choice(TOKENS), pick.choice([1, 3, 8]), pick.choice(GROUPS)
        hidden, width = pick.choice(SIZES[:-1]), pick.choice(SIZES[:-1])
        gate_up = random_fp8(count, 2 * width, hidden, group=group)
        down = random_fp8(count, hidden, width, group=group)
        tensors = {"gate_up": gate_up.values, "gate_up_scales": gate_up.scales}
        tensors |= {"down": down.values, "down_scales": down.scales}
        if pick.random() < 0.5:
            tensors["gate_up_bias"] = numbers(count, 2 * width) / 2
            tensors["down_bias"] = numbers(count, hidden)
        ones = [
            Experts(**{name: t[i : i + 1] for name, t in tensors.items()}, group=group)
            for i in range(count)
        ]
        routing, batch = Routing(pick.randint(1, count)), decode_batch(tokens, pick)
        weights, chosen = REFERENCE.route(torch.randn(tokens, count), routing, batch)
        x, experts = strided(tokens, hidden), Experts(**tensors, group=group)
        got = cpu.moe(x, cpu.pack_experts(experts), weights, chosen)
        check(got, REFERENCE.moe(x, experts, weights, chosen), rounding(cpu))
        stacked = cpu.stack_experts(count, ones.__getitem__)
        assert torch.equal(cpu.moe(x[-1:], stacked, weights[-1:], chosen[-1:]), got[-1:])


def test_a_weight_packed_in_several_pieces_stays_one_byte_a_number(fastest):
    weight, x = random_fp8(2112, 578, group=128), numbers(2, 578)
    layer = fastest.pack_linear(weight)
    assert layer.weight.nbytes == weight.values.numel()
    check(fastest.linear(x, layer), x @ weight.expand().T)


def test_weights_that_the_products_would_misread_are_refused(fastest):
    weight = random_fp8(4, 96, group=32)
    for bad, cause in [
        (weight._replace(group=64), r"scales of shape \(4, 2\)"),
        (random_fp8(4, 96, group=48), "multiple of 32"),
        (weight.values, "has scales"),
    ]:
        with pytest.raises(ValueError, match=cause):
            fastest.pack_linear(bad)
    with pytest.raises(ValueError, match="8-bit"):
        fastest.embed(torch.tensor([0]), fastest.pack_linear(weight))
