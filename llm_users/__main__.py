import sys

from llm_users.cli import main

sys.exit(main())
