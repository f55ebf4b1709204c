"""A site's or a researcher's home: its keys, its roster and its way to the aggregator."""

from pathlib import Path
from typing import TYPE_CHECKING, Literal, Self

from pydantic import Field

from wardsum.errors import WardsumError
from wardsum.files import locked, private_folder, write_durably
from wardsum.protocol.auxiliaries import Auxiliaries
from wardsum.protocol.identity import Bytes32, Card, Identity
from wardsum.protocol.invitation import Invitation, Route
from wardsum.protocol.roster import Roster
from wardsum.record import Record, explained

if TYPE_CHECKING:
    from wardsum.protocol.board import Board

_IDENTITY = "identity.json"
_ROUTE = "aggregator.json"
_RESTORE = "Restore it from a backup."


class _Stored(Record):
    format: Literal[1] = 1
    card: Card
    seed: Bytes32 = Field(repr=False)
    former_cards: tuple[Card, ...] = ()


class Party:
    def __init__(self, home: Path) -> None:
        self.home = home
        self.roster = Roster(home / "roster.json")
        self.reload()

    @classmethod
    def create(cls, home: Path, *, name: str, email: str, role: str) -> Self:
        identity = Identity.generate(email, name, role)
        home = Path(home).absolute()
        with locked(private_folder(home) / "identity.lock"):
            if (home / _IDENTITY).exists():
                raise WardsumError(
                    f"{home} is already initialised.",
                    "Choose another --home, or run `replace-key` for new keys.",
                )
            home.chmod(0o700)
            stored = _Stored(card=identity.card, seed=identity.seed)
            write_durably(home / _IDENTITY, stored.to_bytes())
        return cls(home)

    @staticmethod
    def is_in(home: Path) -> bool:
        return (home / _IDENTITY).exists()

    @classmethod
    def open(cls, home: Path, role: str) -> Self:
        home = Path(home).absolute()
        if not (home / _IDENTITY).exists():
            raise WardsumError(
                f"There is no {role} in {home}.",
                f"Run `wardsum {role} init`, or name the right folder with --home.",
            )
        party = cls(home)
        if party.card.role != role:
            raise WardsumError(
                f"{home} belongs to a {party.card.role}, not a {role}.",
                f"Use `wardsum {party.card.role}` there, or name another folder with --home.",
            )
        return party

    @property
    def card(self) -> Card:
        return self.identity.card

    @property
    def joined(self) -> bool:
        return (self.home / _ROUTE).exists()

    @property
    def joining(self) -> int | None:
        """Changes with every `join`."""
        return (self.home / _ROUTE).stat().st_mtime_ns if self.joined else None

    @property
    def route(self) -> Route:
        if not self.joined:
            raise WardsumError(
                f"{self.card.email} has not joined an aggregator.",
                f"Ask its operator for an invitation, then run `wardsum {self.card.role} join`.",
            )
        with explained(str(self.home / _ROUTE), "Join again."):
            return Route.model_validate_json((self.home / _ROUTE).read_bytes())

    def join(
        self,
        invitation: str,
        *,
        proxy: str | None = None,
        ca_bundle: Path | None = None,
        auxiliary: bool = False,
    ) -> None:
        """Enrol. Joining again with the same invitation and keys changes only the route."""
        from wardsum.protocol.board import Board

        invited = Invitation.from_text(invitation)
        if (invited.email, invited.role) != (self.card.email, self.card.role):
            raise WardsumError(
                f"The invitation is for the {invited.role} {invited.email}, "
                f"but this is the {self.card.role} {self.card.email}.",
                "Check --home, or ask the aggregator's operator for an invitation of your own.",
            )
        route = Route(
            url=invited.url,
            certificate=invited.certificate,
            ca_bundle=str(Path(ca_bundle).absolute()) if ca_bundle else None,
            proxy=proxy,
        )
        with Board(self.identity, route) as board:
            board.enrol(invited.token)
        file = self.auxiliaries.file_for(route.url) if auxiliary else self.home / _ROUTE
        write_durably(file, route.to_bytes())

    def board(self) -> "Board":
        from wardsum.protocol.board import Board

        return Board(self.identity, self.route)

    def replace_key(self) -> None:
        """Make new keys. The party must then join by a fresh invitation and be pinned anew."""
        with locked(self.home / "identity.lock"):
            self.reload()
            old = self.card
            new = Identity.generate(old.email, old.name, old.role)
            stored = _Stored(card=new.card, seed=new.seed, former_cards=(*self.former_cards, old))
            (self.home / _ROUTE).unlink(missing_ok=True)
            write_durably(self.home / _IDENTITY, stored.to_bytes())
            self.reload()
        if pinned := self.roster.cards().get(old.email):
            self.roster.pin([self.card], replacing=[pinned])

    def reload(self) -> None:
        """Another process may have replaced the keys."""
        with explained(str(self.home / _IDENTITY), _RESTORE):
            stored = _Stored.model_validate_json((self.home / _IDENTITY).read_bytes())
        card = stored.card
        self.identity = Identity(card.email, card.name, card.role, stored.seed)
        self.auxiliaries = Auxiliaries(self.home / "auxiliaries", self.identity)
        # What was signed before a key was replaced can still be checked against these.
        self.former_cards = stored.former_cards
        if self.card != card:
            raise WardsumError(f"{self.home / _IDENTITY} is damaged.", _RESTORE)
