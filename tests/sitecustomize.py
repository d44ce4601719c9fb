"""Python runs this first in the processes that tests start."""

from support import rare_collection  # noqa: F401
