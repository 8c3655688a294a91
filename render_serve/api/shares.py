"""Keeps one model's requests from taking all of `--max-requests`."""

from collections import Counter

from render_serve.protocol.errors import Overloaded


class Shares:
    """Half of the places are reserved, in equal parts. The others go to whoever comes first."""

    def __init__(self, places: int, models: int) -> None:
        self._reserved = places // (2 * models)
        self._common = places - models * self._reserved
        self._held = Counter[str]()

    def take(self, model: str) -> None:
        if self._held[model] >= self._reserved:
            if not self._common:
                raise Overloaded(
                    f"{self._held[model]} requests for {model} are in flight already, and the "
                    "other places are kept for other models (--max-requests)"
                )
            self._common -= 1
        self._held[model] += 1

    def release(self, model: str) -> None:
        self._held[model] -= 1
        self._common += self._held[model] >= self._reserved
