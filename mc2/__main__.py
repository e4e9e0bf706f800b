import sys

from mc2.cli import main

if __name__ == "__main__":
    sys.exit(main())
