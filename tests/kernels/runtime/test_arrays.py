import pytest

from gemmtune_kernels.dtypes import Element
from gemmtune_kernels.errors import InvalidProblem
from gemmtune_kernels.runtime.arrays import CUPY, TORCH, ArrayView, framework_of, view_of


@pytest.mark.parametrize(
    ("shape", "strides", "contiguous"),
    [
        ((3, 4), (4, 1), True),
        ((3, 4), (8, 1), False),
        ((3, 4), (1, 3), False),
        ((1, 4), (99, 1), True),
        ((0, 4), (1, 7), True),
    ],
)
def test_contiguity_ignores_dimensions_that_are_never_stepped(shape, strides, contiguous):
    assert ArrayView(0, shape, strides, Element.BF16, 0).contiguous == contiguous


def test_host_data_is_refused_by_name():
    with pytest.raises(InvalidProblem, match="not list"):
        view_of([1.0])
    torch = pytest.importorskip("torch")
    with pytest.raises(InvalidProblem, match="on cpu"):
        view_of(torch.nn.Parameter(torch.zeros(2)))


@pytest.mark.gpu
@pytest.mark.parametrize("framework", [CUPY, TORCH], ids=["cupy", "torch"])
@pytest.mark.parametrize(("dtype", "size"), [(Element.BF16, 2), (Element.FP32, 4), ("int32", 4)])
def test_a_slice_is_viewed_in_place(framework, dtype, size):
    pytest.importorskip(framework.name)
    array = framework.empty((6, 10), dtype, 0)
    assert framework_of(array) is framework
    address = view_of(array).address + 13 * size
    assert view_of(array[1::2, 3:7]) == (address, (3, 4), (20, 1), dtype, 0)


@pytest.mark.gpu
def test_the_stream_is_the_callers():
    import cupy

    torch = pytest.importorskip("torch")
    torch_stream = torch.cuda.Stream()
    with cupy.cuda.Stream() as cupy_stream, torch.cuda.stream(torch_stream):
        assert (CUPY.stream(0), TORCH.stream(0)) == (cupy_stream.ptr, torch_stream.cuda_stream)
