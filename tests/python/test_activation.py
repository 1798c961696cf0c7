"""What an expert computes between dispatch and combine, against float64."""

from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional
from torch.utils import checkpoint

import tokenyard
from tokenyard._calls.routed import DENSE
from tokenyard._experts.grouped import grouped_linear
from tokenyard.nn._activation import weighted, weighted_swiglu

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
NAN = float("nan")


def routing(counts, spare, device):
    """The parts of a `Routed` that experts read. With no spare rows, the host knows the counts."""
    return SimpleNamespace(
        offsets=torch.tensor([0, *counts]).cumsum(0).to(device, torch.int32),
        weights=sample(sum(counts), spare, (), torch.float32, device).requires_grad_(),
        host_counts=None if spare else tuple(counts),
        _state=({DENSE: int(not spare)},),
    )


def sample(held, spare, size, dtype, device):
    """Rows that hold no token hold NaN."""
    rows = torch.cat([2 * torch.randn(held, *size), torch.full((spare, *size), NAN)])
    return rows.to(device, dtype)


def exact(tensor, held=None):
    return tensor.detach()[:held].cpu().double().requires_grad_()


def plain_swiglu(gate_up, weights):
    gate, up = gate_up.unflatten(1, (2, gate_up.size(1) // 2)).unbind(1)
    return gate / (1 + torch.exp(-gate)) * up * weights[:, None]


def assert_rounded_once(ours, theirs, float32_error=2e-5):
    """Within half a unit in the last place. The rows that `theirs` lacks must be zeros."""
    held, limits = len(theirs), torch.finfo(ours.dtype)
    rtol, atol = limits.eps / 2 + 1e-6, float32_error + limits.tiny * limits.eps
    torch.testing.assert_close(exact(ours, held), theirs, rtol=rtol, atol=atol)
    assert not ours[held:].any()


def check(function, plain, rows, routed):
    held = int(routed.offsets[-1])
    inputs = rows.requires_grad_(), routed.weights
    out = function(rows, routed)
    grad = sample(held, len(rows) - held, out.shape[1:], out.dtype, out.device)
    gradients = torch.autograd.grad(out, inputs, grad)

    exact_inputs = [exact(tensor, held) for tensor in inputs]
    expected = plain(*exact_inputs)
    expected_gradients = torch.autograd.grad(expected, exact_inputs, exact(grad, held))
    assert out.dtype == rows.dtype
    assert_rounded_once(out, expected)
    assert_rounded_once(gradients[0], expected_gradients[0], 1e-4)
    assert_rounded_once(gradients[1], expected_gradients[1], 1e-3)
    with torch.no_grad():
        assert torch.equal(function(rows, routed), out)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("width", [1, 4, 37, 264, 768])
def test_swiglu_and_its_gradients(device, dtype, width):
    for counts, spare in ([5, 0, 30], 0), ([3, 6], 6), ([0, 0], 3), ([0], 0), ([], 0):
        gate_up = sample(sum(counts), spare, [2 * width], dtype, device)
        check(weighted_swiglu, plain_swiglu, gate_up, routing(counts, spare, device))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("spare", [0, 4])
def test_the_weighting_of_another_activation(device, dtype, spare):
    inner, routed = sample(9, spare, [24], dtype, device), routing([2, 7], spare, device)
    check(weighted, lambda rows, weights: rows * weights[:, None], inner, routed)


def test_swiglu_takes_any_strides_and_alignment(device):
    values = sample(7 * 32 + 1, 0, (), torch.bfloat16, device)
    for gate_up in values[1:].view(7, 32), values[:-1].view(32, 7).T, values[:32].expand(7, 32):
        check(weighted_swiglu, plain_swiglu, gate_up, routing([7], 0, device))


def test_a_broadcast_gradient(device):
    gate_up, routed = sample(6, 0, [16], torch.float32, device), routing([6], 0, device)
    weighted_swiglu(gate_up, routed).sum().backward()
    expected = plain_swiglu(exact(gate_up), torch.ones(6)).sum(1)
    assert_rounded_once(routed.weights.grad, expected)


def test_only_results_need_fit_float16(device):
    """Gate times up is 2^18, and the weight's gradient 2^20. Low gates overflow an exponential."""
    gate_up = torch.tensor([[512, -60000] * 4 + [512] * 8], dtype=torch.float16, device=device)
    routed = routing([1], 0, device)
    routed.weights = torch.tensor([2**-4], device=device, requires_grad=True)
    out = weighted_swiglu(gate_up.requires_grad_(), routed)
    out.backward(torch.ones_like(out))
    assert out.tolist() == [[2**14, 0] * 4]
    assert gate_up.grad.tolist() == [[32, 0] * 8]
    assert routed.weights.grad.tolist() == [2**20]


def test_swiglu_saves_only_its_inputs(device):
    gate_up, routed = sample(6, 2, [16], torch.bfloat16, device), routing([6], 2, device)
    saved = set()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.add(t.data_ptr()), lambda t: t):
        weighted_swiglu(gate_up.requires_grad_(), routed)
    assert saved == {tensor.data_ptr() for tensor in (gate_up, routed.weights, routed.offsets)}


def test_gradients_of_second_order(device):
    def curvature(out, inputs):
        slopes = torch.autograd.grad(out.square().sum(), inputs, create_graph=True)
        return torch.autograd.grad(sum(slope.square().sum() for slope in slopes), inputs)

    routed = routing([2, 3], 2, device)
    inputs = sample(5, 2, [8], torch.float32, device).requires_grad_(), routed.weights
    exact_inputs = [exact(tensor, 5) for tensor in inputs]
    ours = curvature(weighted_swiglu(inputs[0], routed), inputs)
    for one, expected in zip(
        ours, curvature(plain_swiglu(*exact_inputs), exact_inputs), strict=True
    ):
        assert_rounded_once(one, expected, 1e-5 * expected.abs().max().item())


def test_the_operators_keep_pytorchs_rules(device):
    routed = routing([2, 3], 0, device)
    inputs = sample(16, 0, [5], torch.bfloat16, device).T.requires_grad_(), routed.weights
    torch.library.opcheck(torch.ops.tokenyard.swiglu, (*inputs, routed.offsets))
    inputs = inputs[0].detach()[:, :8], *(tensor.detach() for tensor in inputs), routed.offsets
    torch.library.opcheck(torch.ops.tokenyard.swiglu_backward, inputs)


def test_bad_input_is_refused(device):
    routed = routing([3], 0, device)
    with pytest.raises(tokenyard.ArgumentError, match="has 7 columns"):
        weighted_swiglu(torch.ones(3, 7, device=device), routed)
    with pytest.raises(tokenyard.ArgumentError, match="has 4 rows"):
        weighted_swiglu(torch.ones(4, 8, device=device), routed)
    routed.weights = None
    with pytest.raises(tokenyard.ArgumentError, match="topk_weights is None"):
        weighted_swiglu(torch.ones(3, 8, device=device), routed)


# ---- Between both projections ----

HIDDEN, INNER = 64, 24
# More experts than a warp has threads. The first and the last are idle.
COUNTS = [0, 9, 1, 0, 0, 17] * 6 + [0]


def experts(rows, routed, gate_up_proj, down_proj):
    gate_up = grouped_linear(rows, routed, gate_up_proj, None)
    return grouped_linear(weighted_swiglu(gate_up, routed), routed, down_proj, None)


def plain_experts(rows, weights, gate_up_proj, down_proj, counts):
    ids = torch.repeat_interleave(counts)
    inner = plain_swiglu(torch.einsum("rh,rih->ri", rows, gate_up_proj[ids]), torch.ones(len(rows)))
    return torch.einsum("ri,rhi,r->rh", inner, down_proj[ids], weights)


def expert_inputs(spare, dtype, device):
    routed = routing(COUNTS, spare, device)
    rows = sample(sum(COUNTS), spare, [HIDDEN], dtype, device)
    sizes = (2 * INNER, HIDDEN), (HIDDEN, INNER)
    projections = [sample(len(COUNTS), 0, size, dtype, device) / 16 for size in sizes]
    return rows.requires_grad_(), routed, *(tensor.requires_grad_() for tensor in projections)


def step(forward, rows, routed, *projections):
    out = forward(rows, routed, *projections)
    return out, *torch.autograd.grad(out, (rows, routed.weights, *projections), rows.detach())


def assert_step_matches(results, rows, routed, *projections):
    counts = routed.offsets.diff().cpu()
    held = int(counts.sum())
    inputs = exact(rows, held), exact(routed.weights, held), *map(exact, projections)
    out = plain_experts(*inputs, counts)
    expected = out, *torch.autograd.grad(out, inputs, inputs[0].detach())
    for ours, theirs in zip(results, expected, strict=True):
        error = 4 * torch.finfo(rows.dtype).eps * theirs.abs().max().item()
        assert_rounded_once(ours, theirs, error)
    assert not any(gradient[counts == 0].any() for gradient in results[3:])


@pytest.fixture
def gemm_leaves_garbage(monkeypatch):
    """In all that it is not bound to write. Fresh memory often holds zeros, which hide that."""

    def grouped_mm(left, right, offs):
        out = torch._grouped_mm(left, right, offs)
        if out.dim() == 3:
            unwritten = offs.diff(prepend=offs.new_zeros(1))[:, None, None] == 0
        else:
            unwritten = torch.arange(len(out), device=out.device)[:, None] >= offs[-1]
        return out.masked_fill_(unwritten, NAN)

    monkeypatch.setattr(functional, "grouped_mm", grouped_mm)


@pytest.mark.usefixtures("gemm_leaves_garbage")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("spare", [0, 11])
def test_spare_rows_and_idle_experts_get_zeros(device, dtype, spare):
    inputs = expert_inputs(spare, dtype, device)
    assert_step_matches(step(experts, *inputs), *inputs)


@pytest.mark.usefixtures("gemm_leaves_garbage")
def test_a_compiled_step_gives_the_same_bits(device):
    inputs = expert_inputs(11, torch.bfloat16, device)
    torch.compiler.reset()
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(experts, fullgraph=True, dynamic=True, backend=backend)
    assert all(map(torch.equal, step(compiled, *inputs), step(experts, *inputs)))


def test_a_selective_checkpoint_may_keep_every_result(device):
    def contexts():
        return checkpoint.create_selective_checkpoint_contexts(lambda *_, **__: True)

    def checkpointed(*inputs):
        return checkpoint.checkpoint(experts, *inputs, use_reentrant=False, context_fn=contexts)

    inputs = expert_inputs(11, torch.bfloat16, device)
    assert_step_matches(step(checkpointed, *inputs), *inputs)


def test_a_penalty_on_the_rows_gradient_reaches_the_projections(device):
    def penalty_gradients(out, rows, projections):
        (slope,) = torch.autograd.grad(out.square().sum(), rows, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), projections)

    rows, routed, *projections = expert_inputs(0, torch.float32, device)
    ours = penalty_gradients(experts(rows, routed, *projections), rows, projections)
    rows, weights, *projections = map(exact, (rows, routed.weights, *projections))
    out = plain_experts(rows, weights, *projections, torch.tensor(COUNTS))
    for one, expected in zip(ours, penalty_gradients(out, rows, projections), strict=True):
        assert_rounded_once(one, expected, 1e-5 * expected.abs().max().item())


@pytest.mark.cuda
@pytest.mark.usefixtures("gemm_leaves_garbage")
def test_a_captured_step_follows_new_counts():
    inputs = rows, routed, *_ = expert_inputs(11, torch.bfloat16, "cuda")
    step(experts, *inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step(experts, *inputs)
    for counts in COUNTS, [3, 0] * 18 + [5]:
        routed.offsets.copy_(torch.tensor([0, *counts]).cumsum(0))
        rows.data[sum(counts) :] = NAN
        graph.replay()
        assert_step_matches(results, *inputs)


@pytest.mark.cuda
@pytest.mark.slow
def test_swiglu_past_32_bits():
    """Of bytes in every array, and of elements in `gate_up`."""
    rows, width = 2**19 + 3, 4096
    if torch.cuda.mem_get_info()[0] < 14 * rows * width:
        pytest.skip("needs 30 GB of the GPU's memory")
    routed = routing([rows], 0, "cuda")
    gate_up = torch.randn(rows, 2 * width, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    out = weighted_swiglu(gate_up, routed)
    gradients = torch.autograd.grad(out, (gate_up, routed.weights), out)
    inputs = exact(gate_up[-5:]), exact(routed.weights[-5:])
    expected = plain_swiglu(*inputs)
    assert_rounded_once(out[-5:], expected)
    expected = torch.autograd.grad(expected, inputs, exact(out[-5:]))
    for ours, theirs in zip(gradients, expected, strict=True):
        assert_rounded_once(ours[-5:], theirs, 1e-3)
