import sys

from nestream.cli import main

sys.exit(main())
