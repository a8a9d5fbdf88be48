import sys

from nes_systest.cli import main

sys.exit(main())
