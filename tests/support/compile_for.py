"""Compiles the kernels of `data/compile.txt`, or of a list of solutions, for one chip, and prints what each needs.

It is a script because a process that interprets kernels cannot also compile them.
"""

import collections
import itertools
import json
import re
import struct
import sys
from pathlib import Path

from solvent.core import registry
from solvent.core.solver import Solution
from solvent.runtime import compiler, cuda_driver, device
from support.helpers import KERNEL_FAMILIES, MAIN_CHIPS, ROOT, THOROUGH, listed_problems, listed_solutions

CHIPS = ("sm_80", "sm_90", "sm_100", "gfx90a", "gfx942", "gfx950", "gfx1030", "gfx1100", "gfx1201")
FEATURES = r"wgmma|tcgen05\.mma|mma\.sync|v_mfma|v_wmma|v_dot2|cp\.async|setmaxnreg|atom|buffer_load|[tx]f32"
chip = device.target(sys.argv[1])


def is_sampled_winograd(problem, solver):
    """F(4x4) is the same code as F(2x2), unrolled further, and slow to compile."""
    return solver.family == "winograd" and " fp32 " in str(problem) and (".f2_" in solver.id or chip.arch == "sm_90")


def portable_solutions():
    families = {*KERNEL_FAMILIES, "unfused"} - {"hopper"} - (set() if chip.arch in ("gfx1030", "gfx90a") else {"wave"})
    for i, problem in enumerate(listed_problems(ROOT / "tests" / "data" / "compile.txt")):
        solvers = [s for s in registry.solvers_for(problem) if s.family in families or is_sampled_winograd(problem, s)]
        for solver in solvers:
            if not solver.why_not(problem, chip) and not (solver.family == "igemm" and problem.groups > 2):
                # In a thorough run, the first layer's three directions get every config.
                for config in solver.configs(problem, chip)[: None if THOROUGH and i < 3 else 1]:
                    yield Solution(problem, solver, config)


def share_of_this_chip(solutions):
    """The solutions that show this chip something new. The rest go round the chips."""
    if THOROUGH:
        chips = [arch for arch in CHIPS if device.target(arch).is_nvidia == chip.is_nvidia]
    else:
        chips = MAIN_CHIPS
    seen, turns = set(), collections.defaultdict(lambda: itertools.cycle(chips))
    for solution in solutions:
        shown = shows(solution)
        if next(turns[solution.solver]) == chip.arch or shown - seen:
            yield solution
        seen |= shown


def shows(solution):
    """What this chip must compile at least once."""
    family, kernels = (
        solution.solver.family,
        {specialization.kernel for specialization in solution.specializations(chip)},
    )
    if THOROUGH or chip.arch == "sm_90" or (chip.arch, family) == ("gfx1030", "wave"):
        return {(solution.solver, kernel) for kernel in kernels} or {solution}
    if chip.arch in MAIN_CHIPS:
        return kernels
    return {family} & {"igemm", "wave"}  # the chips differ in their matrix instructions and the width of a wave


specializations = {}
for solution in listed_solutions(Path(sys.argv[2]), chip) if sys.argv[2:] else share_of_this_chip(portable_solutions()):
    for launch in solution.plan(chip).launches:
        specializations.setdefault(
            launch.specialization, (launch, {"solver": solution.solver.id, "problem": str(solution.problem)})
        )

for specialization, (launch, record) in specializations.items():
    binary = compiler.compile_specialization(specialization)
    code = binary.asm["ptx" if chip.is_nvidia else "amdgcn"]
    record["reads_first_tensor"] = specialization.types[0] != "constexpr"
    features = set(re.findall(FEATURES, code))
    record["wide_stores"] = bool(re.search(r"st\.global\S*\.v[24]", code))
    if chip.is_nvidia:
        declared = re.findall(r"^\s*\.param (?:\.[ubf]|\.align 64 .*\[)(32|64|128)\b", code, re.MULTILINE)
        passed = ["128"] * len(launch.maps) + [str(8 * struct.calcsize(letter)) for letter in launch.parameter_format()]
        record |= {"plain": cuda_driver.is_plain(binary), "declared": declared, "passed": passed}
    else:
        record["lds"] = int(re.search(r"\.group_segment_fixed_size: (\d+)", code)[1]) + binary.metadata.shared
        record["uses_lds"] = bool(re.search(r"\bds_(read|write|load|store)", code))
    shared = binary.metadata.shared + launch.reserved_bytes
    print(json.dumps(record | {"kernel": binary.name, "shared": shared, "features": sorted(features)}))
