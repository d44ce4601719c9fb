"""Links what the installed Solvent requires, except Triton, from this environment into a folder of packages."""

import sys
from importlib.metadata import distribution
from pathlib import Path

from packaging.requirements import Requirement

target, linked = Path(sys.argv[1]), {"triton"}  # PyTorch's GPU builds require it


def link_requirements(package: str, extras: set[str]) -> None:
    for needed in map(Requirement, distribution(package).requires or []):
        applies = not needed.marker or any(needed.marker.evaluate({"extra": extra}) for extra in ("", *extras))
        if applies and needed.name not in linked:
            linked.add(needed.name)
            found = distribution(needed.name)
            for name in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
                if not (target / name).exists():
                    (target / name).symlink_to(found.locate_file(name))
            link_requirements(needed.name, needed.extras)


link_requirements("solvent", set())
