import sys

from core_hooks.cli import main

sys.exit(main())
