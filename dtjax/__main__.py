import sys

from dtjax.cli.main import main

sys.exit(main())
