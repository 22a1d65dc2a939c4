"""What a GPU's launcher raises."""


class LaunchError(RuntimeError):
    """A kernel did not compile or did not start. Its cause is the compiler's or the driver's own error."""
