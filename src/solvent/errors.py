"""The exceptions that Solvent raises."""


class SolventError(RuntimeError):
    """Base of Solvent's errors. It is a RuntimeError because PyTorch's are."""


class UsageError(SolventError, ValueError):
    """An illegal argument, flag or setting. The message names it."""


class DimensionError(UsageError, IndexError):
    """A dimension that the tensor does not have, for which PyTorch raises an IndexError."""


class NotApplicableError(SolventError):
    """A solver was handed a problem that it refuses, or no solver is left for a problem."""
