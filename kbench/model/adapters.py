"""The other kinds of suite that kbench runs, by their keys in asv.conf.json."""

import re

GOOGLE, PYTEST = "google_benchmark", "pytest_benchmark"
ASKS_BY_NAME = re.compile(r"""getfixturevalue\(\s*(argname\s*=\s*)?["']benchmark""")
