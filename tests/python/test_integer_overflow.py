"""An integer that overflows wraps before its next use, though both steps are in one kernel."""

import pytest
import torch
from against_eager import compiled, fresh_compiler  # noqa: F401

import shapefuse as sf

# The compilers below ours turn most of these into a negation.
RESULTS = {
    "-a": lambda a, b: -a,
    "abs": lambda a, b: a.abs(),
    "a + b": lambda a, b: a + b,
    "a - b": lambda a, b: a - b,
    "a * b": lambda a, b: a * b,
    "a << b": lambda a, b: a << (b & 7),
    "a * ~0": lambda a, b: a * ~torch.zeros_like(a),
    "~a + 1": lambda a, b: ~a + 1,
    "b - (a + b)": lambda a, b: b - (a + b),
    "abs by where": lambda a, b: torch.where(a < 0, -a, a),
    "abs by bits": lambda a, b: (a + (sign := a >> 8 * a.itemsize - 1)) ^ sign,
    "narrowed": lambda a, b: (-a.long()).to(a.dtype),
    "shifted back": lambda a, b: -a.int() << 16 >> 16,
}
USES = {
    "long": lambda x, b: x.long(),
    "double": lambda x, b: x.double(),
    "== 0": lambda x, b: x == 0,
    "== b": lambda x, b: x == b,
    "< b": lambda x, b: x < b,
    "minimum": lambda x, b: torch.minimum(x, b),
    ">> 1": lambda x, b: x >> 1,
    "at most 0": lambda x, b: x.clamp(max=0),
    "// 3": lambda x, b: x // 3,
    "% 3": lambda x, b: x % 3,
}


@pytest.mark.parametrize(
    "dtype", [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64], ids=str
)
def test_results_wrap_before_they_are_used(device, dtype):
    def uses_of_results(*operands):
        # Each result has operands of its own, so that no two are merged.
        return {
            f"{name}, then {use}": then(result(a, b), b)
            for (name, result), (a, b) in zip(RESULTS.items(), operands, strict=True)
            for use, then in USES.items()
        }

    least, most = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    edges = torch.tensor([least, least + 1, least // 2, -1, 0, 1, 2, most // 2 + 1, most])
    pairs = torch.cartesian_prod(edges, edges).to(dtype).unbind(1)
    operands = [[x.contiguous().to(device) for x in pairs] for _ in RESULTS]
    got = compiled(uses_of_results)(*operands)
    want = uses_of_results(*[pairs] * len(RESULTS))
    assert [name for name in want if not torch.equal(got[name].cpu(), want[name])] == []
    assert sf.stats()["fallbacks"] == {}
