"""mc2's errors. Each is also one of Python's own types, names its cause and the fix, and prints with "mc2:"."""


class Mc2Error(Exception):
    def __str__(self) -> str:
        return reason if (reason := super().__str__()).startswith("mc2 ") else f"mc2: {reason}"


class Mc2ValueError(Mc2Error, ValueError): ...


class Mc2TypeError(Mc2Error, TypeError): ...


class Mc2RuntimeError(Mc2Error, RuntimeError): ...


def reason_of(error: BaseException) -> str:
    """Any error's message, without the prefix, to go inside another."""
    return error.args[0] if isinstance(error, Mc2Error) else str(error)
