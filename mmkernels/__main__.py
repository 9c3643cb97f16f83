import sys

from mmkernels.cli import main

sys.exit(main())
