"""The Triton kernels: in Triton's interpreter, compiled for two GPUs, and on a GPU where there is one."""

import copy
import os
import subprocess
import sys
import warnings

import pytest
import torch
from nn.layer_cases import (
    HARD_MAPS,
    assert_agrees,
    conditioned_layer,
    maps,
    run_layer,
    run_views,
    window_layer,
)

from fedwin.nn import Conditioning, Window, WindowNorm2d, kernels, use_reference

triton = pytest.importorskip("triton")
from fedwin.nn.kernels import cuda  # noqa: E402

INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="this machine has no CUDA device")
not_interpreting = pytest.mark.skipif(INTERPRETING, reason="Triton's interpreter is on")


@pytest.fixture
def triton_on_cpu(monkeypatch):
    monkeypatch.setattr(kernels, "TRITON_DEVICE", "cpu")
    monkeypatch.setattr(kernels, "on_numba", lambda *_: False)


@pytest.fixture
def device(request, monkeypatch):
    if INTERPRETING:  # it is slow, so small maps must reach the second span
        request.getfixturevalue("triton_on_cpu")
        monkeypatch.setattr(cuda, "MOST_STEPS", 2)
        return "cpu"
    if not torch.cuda.is_available():
        pytest.skip("this machine has no CUDA device; test_in_the_interpreter runs this on the CPU")
    return "cuda"


@pytest.fixture
def unchecked():
    kernels.triton_works.cache_clear()
    yield
    kernels.triton_works.cache_clear()


class TestAgreement:
    def test_win_on_random_shapes(self, device):
        windows = [Window(), Window("block", alpha=1.0), Window(ratio=0.3, mix=False), None]
        drawn = [(1, *torch.randint(2, 9, (3,)).tolist()) for _ in range(4)]
        for index, shape in enumerate([(2, 35, 9, 8), (1, 1, 2, 2), *drawn]):
            x = maps(shape).to(device)
            layer = window_layer(shape[1], windows[index % 4]).to(device)
            assert_agrees(run_layer, layer, x)
        assert "_WindowNorm" in layer(x).grad_fn.name()

    def test_volumes(self, device):
        x = maps((2, 3, 6, 4)).to(device).unflatten(2, (2, 3))
        assert_agrees(run_layer, window_layer(3, Window(ratio=0.3, alpha=1.0)).to(device), x)
        assert_agrees(run_views, conditioned_layer(3, (1, 2)).to(device), x.contiguous())

    def test_both_views(self, device):
        for bank, noise, shared in [((1, 2), 0, True), ((3, 4), 1.0, False), (None, 0, False)]:
            layer = conditioned_layer(7, bank, conditioning=Conditioning(bank_noise=noise)).to(device)
            x = maps((2 if shared else 4, 7, 5, 5)).to(device)
            assert_agrees(lambda layer, x, shared=shared: run_views(layer, x, shared), layer, x)

    def test_either_memory_format(self, device):
        for layout in (torch.contiguous_format, torch.channels_last):
            x = maps((2, 35, 7, 6)).to(device).contiguous(memory_format=layout)
            assert_agrees(run_layer, window_layer(35, Window(alpha=1.0)).to(device), x)
            assert_agrees(run_views, conditioned_layer(35, (2, 2)).to(device), x)

    def test_hard_maps(self, device):
        for case, make in HARD_MAPS.items():
            x, tolerance = make((2, 11, 6, 5)), 2e-3 if case == "large mean" else 1e-4
            assert_agrees(run_layer, window_layer(11, Window(alpha=1.0)).to(device), x.to(device), tolerance)
            layer = conditioned_layer(11, (1, 2), around=x).unseen.to(device)
            assert_agrees(run_layer, layer, x[:1].to(device), tolerance)

    def test_half_precision_maps_get_float32_statistics(self, device):
        for dtype in (torch.bfloat16, torch.float16):
            x = (300 * maps((1, 5, 6, 5))).to(device, dtype)  # its squares overflow float16
            layer = conditioned_layer(5, (1, 2)).to(device).unseen
            with torch.autocast(device, dtype):
                mean, var = kernels.moments(x)
                outputs = layer(x), WindowNorm2d(5, window=None).to(device)(x)
            assert kernels.triton_works(x.device)
            torch.testing.assert_close(
                (var, mean), torch.var_mean(x.float(), (2, 3), correction=0), rtol=1e-4, atol=1e-3
            )
            with use_reference():
                expected = layer(x.float()).to(dtype), torch.nn.functional.instance_norm(x.float()).to(dtype)
            torch.testing.assert_close(outputs, expected, rtol=2e-2, atol=1e-2)

    def test_wrong_kernels_fail_their_check(self, device, unchecked, monkeypatch):
        right = cuda.moments
        monkeypatch.setattr(cuda, "moments", lambda x, mix: right(x * 1.01, mix))
        x = maps((2, 5, 4, 4)).to(device)
        with pytest.warns(RuntimeWarning, match="(?s)plain PyTorch.*not close"):
            y = WindowNorm2d(5, window=None).to(device)(x)
        torch.testing.assert_close(y, torch.nn.functional.instance_norm(x))


@not_interpreting
def test_in_the_interpreter():
    """Triton chooses its interpreter when it is imported, so this takes a process of its own."""
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", f"{__file__}::TestAgreement"]
    environment = {**os.environ, "TRITON_INTERPRET": "1", "PYTEST_ADDOPTS": ""}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    assert " passed" in result.stdout and "skipped" not in result.stdout


@not_interpreting
def test_kernels_that_cannot_run_warn_once_and_give_way(triton_on_cpu, unchecked, monkeypatch):
    def refuse(*args, **named):
        raise OSError("no compiler")

    monkeypatch.setattr(cuda, "launch", refuse)
    layer, x = WindowNorm2d(5, window=None), maps((2, 5, 4, 4))
    with pytest.warns(RuntimeWarning, match="plain PyTorch.*no compiler"), torch.inference_mode():
        layer(x)
    with warnings.catch_warnings(action="error"):
        torch.testing.assert_close(layer(x), torch.nn.functional.instance_norm(x))


@not_interpreting
@pytest.mark.parametrize(("capability", "dtype"), [(80, torch.float16), (90, torch.bfloat16)])
def test_every_launch_compiles(capability, dtype, triton_on_cpu, monkeypatch, tmp_path):
    """Takes the signatures from real calls, and builds each down to machine code."""
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    names = {torch.float32: "*fp32", torch.float16: "*fp16", torch.bfloat16: "*bf16", torch.uint8: "*u8"}
    built = set()

    def build(kernel, grid, *args, **named):
        values = dict(zip(kernel.arg_names, args, strict=False)) | named
        signature, constants = {}, {}
        for parameter in kernel.params:
            name, value = parameter.name, values[parameter.name]
            if parameter.is_constexpr or value is None or (type(value) is int and value == 1):
                signature[name], constants[name] = "constexpr", value
            else:
                signature[name] = (
                    names[value.dtype] if torch.is_tensor(value) else {int: "i32", float: "fp32"}[type(value)]
                )
        compiled = triton.compile(ASTSource(kernel, signature, constants), GPUTarget("cuda", capability, 32))
        assert compiled.asm["cubin"]
        assert f"sm_{capability}" in compiled.asm["ptx"]
        built.add(kernel.__name__)

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cuda, "launch", build)
    monkeypatch.setattr(kernels, "triton_works", lambda *_: True)
    x = maps((2, 40, 9, 7)).to(dtype).requires_grad_()
    WindowNorm2d(40)(x).sum().backward()
    for bank, halves in [((1, 2), True), ((3, 4), False)]:
        layer = conditioned_layer(40, bank, conditioning=Conditioning(halves, halves, halves))
        y, error = layer.unseen.normalise(x, None, None, layer.site.current if halves else None)
        (y.sum() + (error or 0)).backward()
    assert built == {
        "sum_moments",
        "finish_moments",
        "apply",
        "differentiate_statistics",
        "differentiate_input",
    }


@needs_gpu
@not_interpreting
def test_a_step_on_a_gpu_never_waits_for_it():
    layer = conditioned_layer(32, (1, 2), conditioning=Conditioning(bank_noise=1.0)).cuda()
    x = maps((4, 32, 9, 7)).cuda().requires_grad_()
    run_views(copy.deepcopy(layer), x)
    torch.cuda.set_sync_debug_mode("error")
    try:
        y, error = run_views(layer, x)
        (y.square().mean() + error).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert x.grad.isfinite().all()
