"""The command: choose an event, and pass it the other arguments."""

import sys

from benchmarks import race
from benchmarks.race import calls, evidence, first, means

EVENTS = {"first": first, "means": means, "evidence": evidence, "calls": calls}

match sys.argv[1:]:
    case [event, *arguments] if event in EVENTS:
        EVENTS[event].STUDY.main(arguments)
    case ["-h" | "--help"]:
        print(race.__doc__)
    case _:
        sys.exit(race.__doc__)
