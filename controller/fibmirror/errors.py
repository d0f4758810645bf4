"""The errors that reach an operator. Each message is one line: the cause, then the remedy."""


class FibmirrorError(Exception):
    """Something that the operator can put right."""


class TargetError(FibmirrorError):
    """The data plane is unreachable or refused a write, so its contents are unknown."""
