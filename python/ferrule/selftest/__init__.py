"""Private: the checks behind `ferrule selftest`."""
