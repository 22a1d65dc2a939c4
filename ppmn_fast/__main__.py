import sys

from ppmn_fast.cli import main

sys.exit(main())
