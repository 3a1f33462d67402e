"""No array crashes an op, loses a part of itself in silence, or raises anything but a BitlaneError."""

import contextlib
import warnings

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode

import bitlane as bl
import bitlane.torch as bt
from bitlane.backends import open_device

SHAPE = 32, 32
WEIGHTS = bl.QTensor.from_blocks(np.ones(SHAPE, np.float32), "F32")
STACK = bl.QTensor.from_blocks(np.arange(4 * 8 * 32, dtype=np.float32).reshape(4, 8, 32), "F32")


def with_storage(nbytes, tensor):
    tensor.untyped_storage().resize_(nbytes)
    return tensor


HOLLOW = {
    "fake": lambda: FakeTensorMode().from_tensor(torch.ones(SHAPE)),
    "freed": lambda: with_storage(0, torch.ones(SHAPE)),
    "freed view": lambda: with_storage(0, torch.ones(2, *SHAPE)[1]),
    "shrunken": lambda: with_storage(64, torch.ones(SHAPE)),
    "one element short": lambda: with_storage(8188, torch.ones(2, *SHAPE)[1].T),
    "zero tensor": lambda: torch._efficientzerotensor(SHAPE),
    "functional": lambda: torch._to_functional_tensor(torch.ones(SHAPE)),
    "nested": lambda: torch.nested.nested_tensor(list(torch.ones(SHAPE))),
    "jagged": lambda: torch.nested.nested_tensor(list(torch.ones(SHAPE)), layout=torch.jagged),
    "sparse": lambda: torch.ones(SHAPE).to_sparse_csr(),
    "uninitialized": lambda: torch.nn.UninitializedParameter(requires_grad=False),
    "packed weight": lambda: bt.Linear(WEIGHTS).weight,
    "masked tensor": lambda: torch.masked.masked_tensor(torch.ones(SHAPE), torch.eye(32) > 0),
    "masked array": lambda: np.ma.masked_equal(np.eye(32, dtype=np.float32), 1),
}
ODD = {
    "none": lambda: None,
    "list": lambda: [[1.0]],
    "scalar": lambda: np.float32(1),
    "no axis": lambda: torch.tensor(1),
    "no columns": lambda: np.ones((32, 0), np.float32),
    "no rows": lambda: torch.ones(0, 32),
    "empty stack": lambda: np.ones((4, 8, 0), np.float32),
    "empty fake": lambda: FakeTensorMode().from_tensor(torch.ones(0, 32)),
    "no bytes": lambda: np.zeros(SHAPE, "V0"),
    "text": lambda: np.full(SHAPE, "a", np.dtypes.StringDType()),
    "dates": lambda: np.zeros(SHAPE, "M8[s]"),
    "big-endian": lambda: np.zeros(SHAPE, ">i8"),
    "matrix": lambda: np.matrix(np.zeros(SHAPE, np.int32)),
    "complex": lambda: torch.ones(SHAPE, dtype=torch.complex32),
    "quantized": lambda: torch.quantize_per_tensor(torch.ones(SHAPE), 1.0, 0, torch.qint8),
    "meta": lambda: torch.ones(SHAPE, dtype=torch.int64, device="meta"),
    "parameter": lambda: torch.nn.Parameter(torch.ones(SHAPE), requires_grad=False),
    "packed": lambda: WEIGHTS,
}
USES = {
    "concat, first": lambda a: bl.concat([a, torch.ones(SHAPE)]),
    "concat, last": lambda a: bl.concat([np.ones(SHAPE, np.float32), a]),
    "concat, alone": lambda a: bl.concat([a]),
    "concat, out": lambda a: bl.concat([torch.ones(SHAPE)], out=a),
    "copy from": lambda a: bl.copy(a, torch.ones(SHAPE)),
    "copy to": lambda a: bl.copy(torch.ones(SHAPE), a),
    "x": lambda a: bl.mul_mat(WEIGHTS, a),
    "w": lambda a: bl.mul_mat(a, torch.ones(SHAPE)),
    "experts": lambda a: bl.mul_mat(STACK, torch.ones(SHAPE), experts=a),
    "stack": lambda a: bl.mul_mat(a, torch.ones(1, 0), experts=np.array([[0]])),
    "blocks": lambda a: bl.QTensor.from_blocks(a, "F32"),
}


def made(make):
    with warnings.catch_warnings(action="ignore"):  # PyTorch calls several of them prototypes
        return make()


@pytest.mark.parametrize("kind", HOLLOW)
def test_an_array_without_its_memory_or_with_a_mask_is_refused(kind):
    array = made(HOLLOW[kind])
    for name, use in USES.items():
        with pytest.raises(bl.BitlaneError, match=None if name == "stack" else "memory|mask"):
            use(array)


@pytest.mark.parametrize("kind", ODD)
def test_an_odd_array_works_or_is_refused(kind):
    array, refusals = made(ODD[kind]), 0
    for use in USES.values():
        refusals += 1
        with contextlib.suppress(bl.BitlaneError):
            use(array)
            refusals -= 1
    assert refusals


def test_storage_is_checked_at_every_call():
    tensor = torch.ones(SHAPE)
    assert bl.concat([tensor]).all()
    with pytest.raises(bl.BitlaneError, match="freed or shrunk"):
        bl.concat([with_storage(64, tensor)])


@pytest.mark.filterwarnings("ignore:Accessing the data pointer")
def test_a_result_is_never_written_into_a_fake_tensor():
    real = torch.ones(SHAPE)
    with FakeTensorMode(allow_non_fake_inputs=True), pytest.raises(bl.BitlaneError, match="fake"):
        bl.concat([real, real])


def test_an_array_with_nothing_masked_is_taken():
    assert bl.concat([np.ma.ones(2), np.ma.ones(1)]).tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("huge", "own_error"),
    [(np.broadcast_to(np.float32(1), (2**30, 2**28)), MemoryError), (torch.ones(1).expand(2**30, 2**28), RuntimeError)],
    ids=["numpy", "torch"],
)
def test_running_out_of_memory_is_our_error_and_the_librarys(huge, own_error):
    with pytest.raises(bl.BitlaneError, match="cannot allocate") as caught:
        bl.concat([huge])
    assert isinstance(caught.value, own_error)


@pytest.mark.parametrize(
    "ids", [torch.tensor([[0, 3, 1]]).T, torch.tensor([[1, 0, 0], [3, 0, 2], [1, 1, 1]]).int()[:, ::2]]
)
def test_expert_ids_may_be_any_view(ids):
    x = torch.randn(3, 32)
    assert torch.equal(bl.mul_mat(STACK, x, experts=ids), bl.mul_mat(STACK, x, experts=np.array(ids.tolist())))


def test_numpy_integers_count_as_integers():
    assert bl.concat([np.ones((1, 1))] * 2, axis=np.int8(-1)).shape == (1, 2)
    assert bl.concat([WEIGHTS, WEIGHTS], axis=np.uint8(1)).shape == (32, 64)
    assert bt.concat([torch.ones(1, 1, requires_grad=True)] * 2, axis=np.int64(1)).shape == (1, 2)
    assert open_device("cpu", np.int64(3)) is open_device("cpu", 3)


def test_a_type_is_a_name():
    with pytest.raises(bl.BitlaneError, match="type's name"):
        bl.QTensor.from_blocks(np.zeros((1, 34), np.uint8), ["Q8_0"])
