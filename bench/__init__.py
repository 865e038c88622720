"""Times the harness against the set-up that anyone would write. docs/speed.md has the method."""
