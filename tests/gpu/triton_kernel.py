import triton
import triton.language as tl


@triton.jit
def double_in_place(values, block: tl.constexpr):
    places = values + tl.program_id(0) * block + tl.arange(0, block)
    tl.store(places, 2 * tl.load(places))
