"""MIOpenDriver's command lines."""
