import sys

from solvent.cli.main import main

sys.exit(main())
