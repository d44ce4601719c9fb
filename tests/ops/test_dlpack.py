"""NumPy's, CuPy's and JAX's arrays as arguments."""

import cProfile

import numpy as np
import pytest
import torch
from support.helpers import random
from torch.testing import assert_close

import solvent
from solvent import functional as S
from solvent.core import dlpack

# Each takes an image, a filter and a vector.
CALLS = {
    "conv2d": lambda x, w, v: S.conv2d(x, w, v, padding=[1, 1]),
    "convolution_backward": lambda x, w, v: S.convolution_backward(x, x, w, None, 1, 1, 1, False, 0, 1, [True] * 3),
    "convolution_activation": lambda x, w, v: S.convolution_activation(x, w, v, padding=1, residual=x),
    "batch_norm": lambda x, w, v: S.batch_norm(x, v, v, v, v),
    "native_batch_norm": lambda x, w, v: S.native_batch_norm(x, v, v, v, v, False, 0.1, 1e-5),
    "native_batch_norm_backward": lambda x, w, v: S.native_batch_norm_backward(
        x, x, v, None, None, v, v, True, 1e-5, [True] * 3
    ),
    "unfold": lambda x, w, v: S.unfold(x, 2),
    "max_pool2d": lambda x, w, v: S.max_pool2d(x, 2),
    "avg_pool3d": lambda x, w, v: S.avg_pool3d(x, 2),
    "add_layer_norm": lambda x, w, v: S.add_layer_norm(x, x, 4, v, v),
    "rms_norm": lambda x, w, v: S.rms_norm(x, 4, v),
    "instance_norm": lambda x, w, v: S.instance_norm(x, weight=v),
    "local_response_norm": lambda x, w, v: S.local_response_norm(x, 3),
    "interpolate": lambda x, w, v: S.interpolate(x, scale_factor=2, mode="bilinear"),
    "softmax": lambda x, w, v: S.softmax(x, 1, dtype=torch.float64),
    "max": lambda x, w, v: tuple(S.max(x, 1)),
    "prelu": lambda x, w, v: S.prelu(x, v),
    "dropout": lambda x, w, v: (S.dropout(x, 1.0), S.dropout(x, training=False)),
    "add": lambda x, w, v: S.add(x, v),
    "tensor_op": lambda x, w, v: S.tensor_op(x, np.float32(2), "mul", addend=v),
}


def planned_batch_norm(x, mean, var):
    scale = torch.ones_like(S.relu(mean))
    return solvent.FusionPlan().batch_norm(training=True)(x, scale, scale, mean, var)


WRITERS = {
    "batch_norm": (lambda x, m, v: S.batch_norm(x, m, v, training=True), "running_mean"),
    "instance_norm": (S.instance_norm, "running_mean"),
    "plan": (planned_batch_norm, "running_mean"),
    "relu": (lambda x, m, v: S.relu(x, inplace=True), "input"),
    "dropout": (lambda x, m, v: S.dropout(x, 1.0, inplace=True), "input"),
}


def operands(device="cpu", dtype=torch.float32):
    given = random(2, 4, 5, 4), random(4, 4, 3, 3), random(4).abs() + 0.5
    return [tensor.to(device, dtype) for tensor in given]


def read_only(tensor):
    array = tensor.numpy().copy()
    array.flags.writeable = False
    return array


class Old:
    """A producer from before DLPack 1.0, which cannot say whether it may be written."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", CALLS)
def test_arrays_give_what_tensors_do(name, autocast):
    x, w, v = operands(dtype=torch.float16 if autocast else torch.float64)
    with torch.autocast("cpu", enabled=autocast):
        expected = CALLS[name](x, w, v)
        assert_close(CALLS[name](*map(read_only, (x, w, v))), expected, rtol=0, atol=0)
        assert_close(CALLS[name](x, Old(w.numpy()), Old(v.numpy())), expected, rtol=0, atol=0)


def test_views_are_shared_and_results_can_be_handed_back():
    array = np.arange(-60.0, 60.0).reshape(2, 6, 10).transpose(0, 2, 1)[:, 1::2]
    tensor = S.dropout(array, training=False)
    assert (tensor.data_ptr(), tensor.stride()) == (array.ctypes.data, (60, 2, 10))
    assert np.array_equal(np.from_dlpack(S.relu(array)), array.clip(0))
    assert S.sum(np.broadcast_to(np.float32(2), (3, 4))) == 24
    assert S.relu(np.zeros((0, 3))).shape == (0, 3)


def test_tensors_beside_arrays_get_their_gradients():
    x, w, _ = operands()
    w.requires_grad_()
    assert_close(*(torch.autograd.grad(S.conv2d(image, w).sum(), w) for image in (x.numpy(), x)))


@pytest.mark.parametrize("name", WRITERS)
def test_writable_arrays_change_in_place_and_others_are_refused(name):
    (call, written), (x, _, v) = WRITERS[name], operands()
    tensors = x, v, v + 1
    writable, fixed = [t.numpy().copy() for t in tensors], list(map(read_only, tensors))
    old = [Old(array.copy()) for array in writable]
    assert_close(call(*writable), call(*tensors))
    assert_close(list(map(torch.from_numpy, writable)), list(tensors))
    for given in (fixed, old):  # with the call already cached
        with pytest.raises(solvent.SolventError, match=f"{written} is changed in place, but it is a read-only"):
            call(*given)


@pytest.mark.parametrize("name", WRITERS)
def test_an_expanded_tensor_is_refused_before_anything_changes(name):
    x, mean = operands()[0][:1].expand(2, -1, -1, -1), torch.zeros(4)
    with pytest.raises(solvent.SolventError, match=r"(input|running_var) is changed in place, but more than one"):
        WRITERS[name][0](x, mean, torch.ones(1).expand(4))
    assert not mean.any()


def test_a_solution_takes_arrays():
    line = "batch_norm fwd fp32 x=2x4x5x4 running=fp32"
    solution, (x, _, v) = solvent.solutions(line, device="cpu")[0], operands()
    mean, var = np.zeros(4, np.float32), v.numpy()
    assert_close(solution(read_only(x), mean, var, 1e-5, 1.0), S.batch_norm(x, None, None, training=True))
    assert_close(torch.from_numpy(mean), x.mean((0, 2, 3)))
    with pytest.raises(solvent.SolventError, match="input 2 is changed in place"):
        solution(x, mean, read_only(v), 1e-5, 1.0)


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.ones((3, 4))[:, ::-1], r"shape \[3, 4\] has a negative stride"),
        (Old(np.ones((3, 4))[::-1]), "has a negative stride"),
        (np.ones(3, np.dtype(float).newbyteorder()), "cannot be shared through DLPack"),
        (np.array(["text"]), "cannot be shared through DLPack"),
        (np.ones(3, int), "input has type torch.int64"),
        (np.zeros(17, np.uint8)[1:].view(np.float32), "alignment"),
    ],
)
def test_arrays_that_no_kernel_can_read_are_refused(array, message):
    with pytest.raises(solvent.SolventError, match=message):
        S.relu(array)


def test_a_warm_call_on_tensors_looks_for_no_array():
    given, calls = operands(), [CALLS[name] for name in ("conv2d", "batch_norm", "max_pool2d", "rms_norm", "add")]
    for call in calls:
        call(*given)
        with cProfile.Profile() as profile:
            call(*given)
        assert dlpack.is_array.__code__ not in [entry.code for entry in profile.getstats()]


@pytest.mark.gpu
def test_cupy_arrays_are_shared_in_the_order_of_their_stream():
    cupy = pytest.importorskip("cupy")
    x, _, _ = tensors = operands("cuda")
    given = [cupy.asarray(tensor.cpu().numpy()) for tensor in tensors]
    for call in CALLS.values():
        assert_close(call(*given), call(*tensors))
    mean, var = cupy.zeros(4, cupy.float32), cupy.ones(4, cupy.float32)
    y = S.batch_norm(given[0], mean, var, training=True, momentum=1.0)
    assert_close(torch.as_tensor(mean.get()), x.mean((0, 2, 3)).cpu())
    assert cupy.from_dlpack(y).data.ptr == y.data_ptr()
    with pytest.raises(solvent.SolventError, match="negative stride"):
        S.relu(given[0][::-1])

    late, stream = cupy.zeros(1024, cupy.float32), cupy.cuda.Stream(non_blocking=True)
    S.relu(late)  # the next call must not wait for a compiler
    late.fill(0)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
        torch.cuda._sleep(10**8)
    with stream:
        late.fill(3)
        y = S.relu(late)
    assert y.eq(3).all()


@pytest.mark.gpu
def test_jax_arrays_are_read_but_never_written(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jnp = pytest.importorskip("jax.numpy")
    given = [jnp.asarray(tensor.numpy()) for tensor in operands()]
    tensors = operands("cuda" if given[0].device.platform == "gpu" else "cpu")
    for call in CALLS.values():
        assert_close(call(*given), call(*tensors))
    assert S.dropout(given[0], training=False).data_ptr() == given[0].unsafe_buffer_pointer()
    assert jnp.array_equal(jnp.from_dlpack(S.relu(given[0])), given[0].clip(0))
    for call, written in WRITERS.values():
        for dtype in (jnp.float32, jnp.bfloat16):
            with pytest.raises(solvent.SolventError, match=f"{written} is changed in place"):
                call(*(array.astype(dtype) for array in (given[0], given[2], given[2])))
