import sys

from nes_systest.modeltest.cli import main

sys.exit(main())
