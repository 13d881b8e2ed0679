"""The kernel compiled for other CPUs than this one."""

import json
import platform

import pytest

from tests.reference import EVERY_DTYPE
from tests.stores import run_python
from tierstore._base.vectors import has_feature

pytestmark = pytest.mark.slow
_X86 = platform.machine() in ("x86_64", "AMD64")
_ASSEMBLY = """
    import json, sys
    from tierstore._kernels.inspection import inspect_kernel
    reports = {dtype: inspect_kernel(dtype, int(sys.argv[1])) for dtype in sys.argv[2:]}
    print(json.dumps({dtype: vars(report) for dtype, report in reports.items()}))
"""
# Numba compiles only for its own architecture, so the loop's IR is handed to LLVM's Arm back end.
_ARM_ASSEMBLY = """
    import json, re, sys
    import llvmlite.binding as llvm
    from tierstore._base.jit import c_function
    from tierstore._kernels.pooling import pooling_loop
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple("aarch64-unknown-linux-gnu")
    found = {}
    for dtype in sys.argv[1:]:
        text = c_function(pooling_loop(dtype, 64), cache=False).inspect_llvm()
        text = re.sub(r'^target .*|"target-(cpu|features)"="[^"]*"', "", text, flags=re.M)
        machine = target.create_target_machine(cpu="neoverse-n1")
        found[dtype] = machine.emit_assembly(llvm.parse_assembly(text))
    print(json.dumps(found))
"""


def for_cpu(name, tmp_path, features=""):
    return {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features, "NUMBA_CACHE_DIR": tmp_path}


def lines_with(assembly, instructions, register):
    lines = (line.strip() for line in assembly.splitlines())
    return [line for line in lines if line.startswith(instructions) and register in line]


if _X86:

    @pytest.mark.parametrize(
        ("cpu", "dim", "dtypes"),
        [("icelake-server", 128, EVERY_DTYPE), ("skylake-avx512", 100, ("fp32",))],
    )
    def test_an_avx512_cpu_gets_512_bit_arithmetic(cpu, dim, dtypes, tmp_path):
        target = for_cpu(cpu, tmp_path, "+avx512f,+avx512bw,+f16c")
        reports = json.loads(run_python(_ASSEMBLY, dim, *dtypes, **target))
        for dtype in dtypes:
            assert lines_with(reports[dtype]["assembly"], ("vaddps", "vfmadd"), "%zmm"), dtype
            assert lines_with(reports[dtype]["assembly"], "prefetch", ""), dtype
            assert reports[dtype]["vector_bits"] == 512

    def test_an_avx2_cpu_gets_256_bit_arithmetic_and_converts_halves_in_vectors(tmp_path):
        haswell = for_cpu("haswell", tmp_path, "+avx2,+fma,+f16c")
        report = json.loads(run_python(_ASSEMBLY, 128, "fp16", **haswell))
        assembly = report["fp16"]["assembly"]
        assert lines_with(assembly, ("vaddps", "vfmadd"), "%ymm")
        assert lines_with(assembly, "vcvtph2ps", "%ymm")
        assert "%zmm" not in assembly
        assert report["fp16"]["vector_bits"] == 256


def test_an_arm_cpu_gets_neon_arithmetic(tmp_path):
    found = json.loads(run_python(_ARM_ASSEMBLY, *EVERY_DTYPE, **for_cpu("generic", tmp_path)))
    for dtype in EVERY_DTYPE:
        assert lines_with(found[dtype], ("fadd", "fmla"), ".4s"), dtype
        assert lines_with(found[dtype], "prfm", ""), dtype


@pytest.mark.parametrize(
    ("cpu", "features", "wider"),
    [
        ("generic", "", "%ymm"),
        *[("haswell", "+avx2,+fma,+f16c", "%zmm")] * has_feature("avx2"),
    ],
)
def test_results_are_right_when_compiled_for_narrower_vectors(cpu, features, wider):
    script = """
        import sys
        import numpy as np
        from tests.reference import MODES, assert_close, pool
        from tests.kernels import test_special_values as special
        from tests.stores import make_store, random_bags, random_table
        from tierstore._kernels.inspection import inspect_kernel
        assert sys.argv[1] not in inspect_kernel("fp32", 3).assembly
        special.test_every_16_bit_value_is_widened_exactly("fp16", 21)
        special.test_every_8_bit_float_is_widened_exactly(21)
        rng = np.random.default_rng(0)
        for dtype, dim in (("bf16", 5), ("int4", 333)):
            table, values = random_table(rng, 50, dim, dtype)
            ids, starts = random_bags(rng, 50, [3, 0, 90, 1], np.int32)
            with make_store({"t": table}) as store:
                for mode in MODES:
                    expected = pool(values, ids, starts, mode=mode)
                    assert_close(store.lookup("t", ids, starts, mode=mode), expected)
    """
    run_python(script, wider, NUMBA_CPU_NAME=cpu, NUMBA_CPU_FEATURES=features)
