"""The auxiliary aggregators that a party has joined. It dials no others, whatever a study says."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from wardsum.errors import WardsumError
from wardsum.files import private_folder
from wardsum.protocol.invitation import Route
from wardsum.record import explained

if TYPE_CHECKING:
    from wardsum.protocol.board import Board
    from wardsum.protocol.identity import Identity


class Auxiliaries:
    def __init__(self, folder: Path, identity: "Identity") -> None:
        self._folder, self._identity = folder, identity
        self._boards: dict[Route, Board] = {}

    def file_for(self, url: str) -> Path:
        return (
            private_folder(self._folder) / f"{hashlib.sha256(url.encode()).hexdigest()[:16]}.json"
        )

    def routes(self) -> dict[str, Route]:
        with explained(f"A file in {self._folder}", "Join that auxiliary aggregator again."):
            routes = [
                Route.model_validate_json(p.read_bytes()) for p in self._folder.glob("*.json")
            ]
        return {route.url: route for route in routes}

    def boards(self, urls: Sequence[str]) -> list["Board"]:
        from wardsum.protocol.board import Board

        routes = self.routes() if urls else {}
        for url in urls:
            if url not in routes:
                raise WardsumError(f"You have not joined {url}.", "Run `join INVITE --auxiliary`.")
            if routes[url] not in self._boards:
                self._boards[routes[url]] = Board(self._identity, routes[url])
        return [self._boards[routes[url]] for url in urls]
