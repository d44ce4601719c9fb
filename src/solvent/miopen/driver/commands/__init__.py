"""MIOpenDriver's commands, one module for each primitive."""
