"""MIOpenDriver's command lines and output, translated to and from problems."""
