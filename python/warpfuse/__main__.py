import sys

from warpfuse.cli import main

sys.exit(main())
