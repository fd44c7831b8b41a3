"""Names for the nodes and values of a graph that is being written."""


class UniqueNames:
    """Hands out each name once."""

    def __init__(self) -> None:
        self._last_number: dict[str, int] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._last_number

    def reserve(self, name: str) -> str:
        """`name`, or a numbered form of it if it is taken."""
        unique = name
        while unique in self._last_number:
            self._last_number[name] += 1
            unique = f"{name}_{self._last_number[name]}"
        self._last_number[unique] = 0
        return unique
