"""Compiles the kernels of `data/compile.txt` for one chip, and prints what each needs.

It is a script because a process that interprets kernels cannot also compile them.
"""

import json
import re
import struct
import sys

from support import KERNEL_FAMILIES, ROOT, listed_problems

from solvent.core import registry
from solvent.runtime import compiler, cuda_driver, device

chip = device.target(sys.argv[1])
families = KERNEL_FAMILIES if chip.arch in ("gfx1030", "gfx90a") else set(KERNEL_FAMILIES) - {"wave"}
variants = {}
for i, problem in enumerate(listed_problems(ROOT / "tests" / "data" / "compile.txt")):
    for solver in registry.solvers_for(problem):
        if solver.family in families and not solver.why_not(problem, chip):
            # The first layer's three directions get every config; the others, the default.
            for config in solver.configs(problem, chip)[: None if i < 3 else 1]:
                for launch in solver.plan(problem, chip, config).launches:
                    variants.setdefault(launch.variant, (launch, {"solver": solver.id, "problem": str(problem)}))

for variant, (launch, record) in variants.items():
    binary = compiler.compile_variant(variant)
    code = binary.asm["ptx" if chip.is_nvidia else "amdgcn"]
    record["reads_first_tensor"] = variant.types[0] != "constexpr"
    features = set(re.findall(r"wgmma|mma\.sync|v_mfma|v_wmma|v_dot2|cp\.async|atom", code))
    record["wide_stores"] = bool(re.search(r"st\.global\S*\.v[24]", code))
    if chip.is_nvidia:
        declared = re.findall(r"^\s*\.param \.[ubf](32|64)\b", code, re.MULTILINE)
        passed = [str(8 * struct.calcsize(letter)) for letter in launch.parameter_format()]
        record |= {"plain": cuda_driver.is_plain(binary), "declared": declared, "passed": passed}
    else:
        record["lds"] = int(re.search(r"\.group_segment_fixed_size: (\d+)", code)[1]) + binary.metadata.shared
        record["uses_lds"] = bool(re.search(r"\bds_(read|write|load|store)", code))
    print(json.dumps(record | {"kernel": binary.name, "shared": binary.metadata.shared, "features": sorted(features)}))
