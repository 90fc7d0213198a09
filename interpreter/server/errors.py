class Refusal(Exception):
    """Why a request cannot be served. Both SDKs show the text."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class KernelError(Refusal):
    """A kernel did not start, or ended while it was needed."""

    def __init__(self, message: str) -> None:
        super().__init__(500, message)
