"""Python runs this first in the processes that tests start."""

import rare_collection  # noqa: F401
