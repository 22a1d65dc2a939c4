import copy

import pytest
import torch
import torch.nn.functional as F

from ppmn_fast import PyramidMatching
from tests.checks import plain_head, plain_pool, plain_pyramid

HEADS = {"paper": {}, "light": {"fusion_kernel": 1, "pool": 2}}


def small_head(kind, backend, device="cpu", **options):
    return PyramidMatching(6, (8, 4, 4), fused_channels=10, backend=backend, **HEADS[kind], **options).to(device)


def maps(count, device="cpu", size=(10, 5)):
    return torch.randn(count, 6, *size, device=device, requires_grad=True)


def with_grads(out, head, *inputs):
    return [out, *torch.autograd.grad(out.square().sum(), [*inputs, *head.parameters()])]


def test_the_papers_shapes_and_keys():
    head = PyramidMatching(16)
    assert head(torch.randn(2, 16, 10, 5), torch.randn(2, 16, 10, 5)).view(2, -1).shape == (2, 1024 * 5 * 2)
    assert {key: list(x.shape) for key, x in head.state_dict().items() if "1." not in key and "2." not in key} == {
        "branches.0.weight": [512, 32, 3, 3],
        "branches.0.bias": [512],
        "fuse.weight": [1024, 1024, 3, 3],
        "fuse.bias": [1024],
    }


@pytest.mark.parametrize("size", [(4, 3), (1, 2)])
@pytest.mark.parametrize("kind", HEADS)
def test_every_call_is_the_head_as_written(kernel, kind, size):
    head, a, b = (
        small_head(kind, kernel.backend, kernel.device),
        maps(2, kernel.device, size),
        maps(2, kernel.device, size),
    )
    for out, i, j in [
        (head(a, b), [0, 1], [0, 1]),
        (head.all_pairs(a, b).flatten(0, 1), [0, 0, 1, 1], [0, 1, 0, 1]),
        (head.pairs(a, b, [1, 1, 0], [0, 0, 1]), [1, 1, 0], [0, 0, 1]),
    ]:
        torch.testing.assert_close(with_grads(out, head, a, b), with_grads(plain_head(head, a[i], b[j]), head, a, b))


def test_tied_is_the_head_with_opposite_weights():
    tied, plain, a, b = small_head("light", "cpp", tied=True), small_head("light", "reference"), maps(3), maps(3)
    state = tied.state_dict()
    plain.load_state_dict(
        state | {k: torch.cat([w, -w], 1) for k, w in state.items() if "branches" in k and "weight" in k}
    )
    torch.testing.assert_close(tied(a, b), plain_head(plain, a, b))


def test_unit_compares_the_directions_of_one_projection():
    head, a, b = small_head("light", "auto", tied=True, unit=True).double(), maps(3).double(), maps(3).double()
    first, second = (
        F.rms_norm(plain_pyramid(x, *head.branches.arguments()).movedim(1, 3), [16], eps=1e-4) for x in (a, b)
    )
    expected = plain_pool(head.fuse((first - second).relu().movedim(3, 1)).relu(), 2)
    torch.testing.assert_close(with_grads(head(a, b), head, a, b), with_grads(expected, head, a, b))
    with pytest.raises(ValueError, match="needs tied"):
        small_head("light", "cpp", unit=True)


def test_a_symmetric_head_does_not_care_for_a_pairs_order(kernel):
    head = small_head("light", kernel.backend, kernel.device, tied=True, unit=True, symmetric=True)
    a, b = maps(2, kernel.device, (3, 2)), maps(3, kernel.device, (3, 2))
    torch.testing.assert_close(head.all_pairs(a, b), head.all_pairs(b, a).transpose(0, 1))


@pytest.mark.parametrize("kind", HEADS)
def test_empty_batches(kernel, kind):
    head, a = small_head(kind, kernel.backend, kernel.device), maps(2, kernel.device, (3, 2))
    assert head(a[:0], a[:0]).shape[:2] == head.pairs(a, a, [], []).shape[:2] == (0, 10)
    out = head.all_pairs(a, a[:0])
    assert out.shape[:3] == (2, 0, 10)
    assert not any(grad.any() for grad in with_grads(out, head, a)[1:])


@pytest.mark.parametrize("kind", HEADS)
def test_autocast_as_conv2d(kernel, dtype, kind):
    head, a = small_head(kind, kernel.backend, kernel.device), maps(2, kernel.device, (3, 2))
    with torch.autocast(kernel.device, dtype, dtype != torch.float32):
        ours, plain = head(a, a), plain_head(head, a, a)
    torch.testing.assert_close(ours, plain, rtol=0, atol=8 * torch.finfo(dtype).eps)
    assert {grad.dtype for grad in with_grads(ours, head, a)[1:]} == {torch.float32}


def test_changed_weights_are_never_stale(kernel):
    head, a = small_head("light", kernel.backend, kernel.device), maps(2, kernel.device, (2, 2))
    changes = [
        lambda: torch.optim.SGD(head.parameters(), 0.1, fused=True).step(),
        lambda: head.load_state_dict(small_head("light", "reference").state_dict()),
        lambda: [weight.data.mul_(2) for weight in head.parameters()],
        lambda: head.half().float(),
    ]
    for change in changes:
        head(a, a).sum().backward()
        change()
        torch.testing.assert_close(copy.deepcopy(head)(a, a), plain_head(head, a, a))
        torch.testing.assert_close(head(a, a), plain_head(head, a, a))


def test_a_second_derivative_is_refused(kernel):
    head, a = small_head("light", kernel.backend, kernel.device), maps(2, kernel.device, (2, 2))
    (grad,) = torch.autograd.grad(head(a, a).square().sum(), a, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        grad.sum().backward()


@pytest.mark.parametrize(("kind", "compiler"), [("paper", "aot_eager"), ("light", "inductor")])
def test_compiles_whole_and_once(kind, compiler):
    head = PyramidMatching(32, (64, 64), (1, 2), 64, backend="cpp", **HEADS[kind])

    def calls(a, b):
        return head(a, a), head.all_pairs(a, b), head.pairs(a, b, [0, 1], [1, 1])

    torch.compiler.reset()
    compiled = torch.compile(calls, fullgraph=True, dynamic=True, backend=compiler)
    for probes, gallery in [(70, 4), (81, 7), (90, 3)] if kind == "paper" else [(3, 4), (4, 7), (6, 9)]:
        a, b = (torch.randn(n, 32, 10, 5, requires_grad=True) for n in (probes, gallery))
        with torch._dynamo.config.patch(error_on_recompile=True):
            ours, eager = (with_grads(sum(x.square().sum() for x in f(a, b)), head, a, b) for f in (compiled, calls))
        assert all((x - y).norm() <= 1e-3 * y.norm() for x, y in zip(ours, eager))


def test_training_with_and_without_kernels_gives_the_same_losses():
    def losses(backend):
        torch.manual_seed(0)
        head, a, b = small_head("light", backend, norm=True), maps(6), maps(6)
        optimizer = torch.optim.SGD(head.parameters(), 0.1)
        for _ in range(10):
            loss = torch.nn.functional.cross_entropy(head.all_pairs(a, b).mean((2, 3, 4)) * 30, torch.arange(6))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            yield loss.item()

    ours = list(losses("cpp"))
    assert ours == pytest.approx(list(losses("reference")), rel=1e-3)
    assert ours[-1] < 0.9 * ours[0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda head: head(maps(2), maps(3)), "all_pairs"),
        (lambda head: head(maps(2), maps(2, size=(9, 5))), "one height and width"),
        (lambda head: head.all_pairs(maps(2)[:, :5], maps(2)), r"\[N, 6, H, W\]"),
        (lambda head: head.pairs(maps(2), maps(2), [0], [2]), r"in 0\.\.1"),
        (lambda head: head.pairs(maps(2), maps(2), [-1], [0]), r"in 0\.\.1"),
        (lambda head: head.pairs(maps(2), maps(2), [0.5], [0]), "integers"),
        (lambda head: head.double()(maps(2).double(), maps(2).double()), "float32, float16 or bfloat16"),
        (lambda head: small_head("light", "cupy"), "no op of this module"),
    ],
)
def test_bad_input_says_what_to_pass(call, message):
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        call(small_head("light", "cpp"))


def test_all_pairs_trains_after_a_call_in_inference_mode(cpu_kernel):
    """The two calls share their pairs' indices."""
    head, a = PyramidMatching(8, (8,), (1,), 8, 1, backend="cpp"), torch.randn(7, 8, 4, 3, requires_grad=True)
    with torch.inference_mode():
        expected = head.all_pairs(a, a[:5])
    out = head.all_pairs(a, a[:5])
    out.sum().backward()
    assert torch.equal(out, expected)
