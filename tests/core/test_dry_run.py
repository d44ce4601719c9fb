"""A dry run is no setting: it hears every problem while it lasts, and nothing carries it further."""

import torch
from support.helpers import random
from torch import nn

import solvent
from solvent.core.dispatch.selection import DRY_RUN
from solvent.core.options import CURRENT, Options
from solvent.pytorch.report import dry_run_of


class Direct(nn.Module):
    """Calls Solvent outside any graph, and so on real tensors."""

    @torch.compiler.disable
    def forward(self, x):
        self.settings = CURRENT.get()
        return solvent.functional.softmax(x, -1)


def test_a_dry_run_hears_a_warm_call_and_leaves_the_options_alone():
    model, x = Direct(), random(4, 8, dtype=torch.float32)
    model(x)
    assert [problem.primitive for problem, _ in dry_run_of(model, x).chosen] == ["softmax"]
    assert (model.settings, DRY_RUN.get()) == (Options(), None)
    torch.testing.assert_close(model(x), x.softmax(-1))
