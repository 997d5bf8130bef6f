import sys

from kvtier.actors.cli import main

sys.exit(main())
