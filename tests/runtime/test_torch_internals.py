"""PyTorch's private interfaces are used in one package."""

import ast
import re
from pathlib import Path

import solvent

SOURCE = Path(solvent.__file__).parent
OF_OTHER_LIBRARIES = {
    *("_asdict", "_field_defaults", "_fields", "_make", "_replace"),  # named tuples
    *("_at_fork_reinit", "_data", "_exit", "_getframe", "_is_owned"),  # the standard library
    *("_init_handles", "_runtime"),  # Triton
}
BY_NAME = {"attrgetter", "delattr", "getattr", "hasattr", "methodcaller", "setattr"}


def foreign_private_names(source):
    """The private names that a module imports or looks up, less those that it gives its own classes."""
    used, own = [], set()
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.FunctionDef(name) | ast.Attribute(ast.Name("self" | "cls"), name, ast.Store()):
                own.add(name)
            case ast.Attribute(value, name) if ast.unparse(value) not in ("self", "cls"):
                used.append(name)
            case ast.Import(names):
                used += [alias.name for alias in names]
            case ast.ImportFrom(module, names) if not module.startswith("solvent"):
                used += [module, *(alias.name for alias in names)]
            case ast.Call(ast.Name(name) | ast.Attribute(attr=name), arguments) if name in BY_NAME:
                used += [str(each.value) for each in arguments[:2] if isinstance(each, ast.Constant)]
            case ast.Constant(str(text)) if text.startswith("torch._"):
                used.append(text)
    return set(re.findall(r"\b_[A-Za-z]\w*", " ".join(used))) - own - OF_OTHER_LIBRARIES


def test_each_kind_of_private_use_is_noticed():
    lines = "import torch._a", "from torch.utils._b import _c", "x._d()", "getattr(x, '_e')", "sys.modules['torch._f']"
    assert foreign_private_names("\n".join(lines)) == {"_a", "_b", "_c", "_d", "_e", "_f"}


def test_only_one_package_uses_private_interfaces():
    paths = [path for path in SOURCE.rglob("*.py") if path.parent.name != "torch_internals"]
    assert not {str(path): names for path in paths if (names := foreign_private_names(path.read_text()))}
