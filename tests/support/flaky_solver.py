"""A solver whose configs misbehave. Importing this module adds it to the registry."""

import os
import signal
import time
from dataclasses import dataclass, replace

import torch

from solvent.core import registry
from solvent.core.solver import Config
from support.helpers import Planted


@dataclass(frozen=True)
class Fault(Config):
    fault: str


class Flaky(Planted):
    def configs(self, problem, device):
        return [Fault(os.environ["FAULTS"].split()[0])]

    def search_space(self, problem, device):
        return map(Fault, os.environ["FAULTS"].split())

    def plan(self, problem, device, config):
        plan = super().plan(problem, device, config)

        def run(inputs, outputs, workspace):
            with open(os.environ["FAULT_LOG"], "a") as log:
                print(config.fault, file=log)
            if config.fault in ("crash", "killed"):
                os.kill(os.getpid(), signal.SIGSEGV if config.fault == "crash" else signal.SIGTERM)
            if config.fault == "poison" and len(inputs[0]) == 13:  # takes down the process that started this one
                os.kill(os.getppid(), signal.SIGKILL)
                time.sleep(1000)
            while config.fault == "stall" and os.path.exists(os.environ.get("STALL_WHILE", "")):
                time.sleep(0.02)
            time.sleep({"slow": 0.1, "hang": 1000}.get(config.fault, 0))
            if config.fault == "fault":  # an index out of range, after which the GPU refuses this process
                inputs[0][torch.tensor([99], device=inputs[0].device)]
            if config.fault == "spin":
                torch.cuda._sleep(40 * 10**9)
            plan.run(inputs, outputs, workspace)
            outputs[0].add_(config.fault == "wrong")

        return replace(plan, run=run)


_registered, _flaky = registry.solvers, Flaky(None)
registry.solvers = lambda name: [*_registered(name), _flaky]
