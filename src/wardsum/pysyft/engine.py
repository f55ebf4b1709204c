"""What a Syft client has in place of its sync engine. It holds no connection of Syft's."""

import os
from collections.abc import Callable
from typing import Any, NoReturn, Self

from syft.sync.file_writer import FileWriter
from syft.sync.peers.peer import Peer
from syft.sync.peers.peer_list import PeerList
from syft.sync.syftbox_manager import SyftboxManager

from wardsum.errors import WardsumError
from wardsum.files import private_folder
from wardsum.protocol.identity import checked_email
from wardsum.protocol.party import Party


class Engine(SyftboxManager):
    party: Party
    exchange: Callable[[], None]

    @classmethod
    def of(cls, party: Party, exchange: Callable[[], None]) -> Self:
        box, is_site = private_folder(party.home / "syftbox"), party.card.role == "site"
        (box / party.card.email).mkdir(exist_ok=True)
        return cls(
            file_writer=FileWriter(base_path=box, write_files=False),
            syftbox_folder=box,
            email=party.card.email,
            has_do_role=is_site,
            has_ds_role=not is_site,
            party=party,
            exchange=exchange,
        )

    def sync(self, *_: Any, **__: Any) -> None:
        """Syft's options concern its checkpoints, of which there are none."""
        self.exchange()

    @property
    def approved_peers(self) -> list[Peer]:
        """The pinned parties of the other role."""
        cards = self.party.roster.cards().values()
        return [Peer(email=card.email) for card in cards if card.role != self.party.card.role]

    @property
    def peers(self) -> PeerList:
        if os.environ.get("PRE_SYNC", "true").lower() == "true":
            self.sync()
        return PeerList(self.approved_peers)

    def load_peers(self, force_download: bool = False) -> None:
        """The roster is read afresh at every use."""

    def add_peer(self, peer_email: str, *_: Any, **__: Any) -> None:
        card = self.party.roster.cards()[self.pinned(peer_email)]
        print(f"{card.email} is your peer, pinned with the fingerprint {card.fingerprint}.")

    def approve_peer_request(self, email_or_peer: str | Peer, *_: Any, **__: Any) -> None:
        self.add_peer(_email(email_or_peer))

    def reject_peer_request(self, email_or_peer: str | Peer) -> None:
        self.party.roster.unpin(email := self.pinned(_email(email_or_peer)))
        print(f"{email} is no longer trusted.")

    def pinned(self, email: str) -> str:
        """An address alone proves nothing, so no call here pins a key."""
        email, peers = checked_email(email), [peer.email for peer in self.approved_peers]
        if email not in peers:
            raise WardsumError(
                f"{email} is not a peer. Your peers are: {', '.join(peers) or 'nobody yet'}.",
                f"Check its fingerprint, and pin it with `wardsum {self.party.card.role} trust "
                "ROSTER`. The aggregator's operator has the roster.",
            )
        return email

    def delete_syftbox(self, *_: Any, **__: Any) -> NoReturn:
        raise WardsumError(
            "The Syft folder is part of this party's records, which Syft may not delete.",
            "Use `delete_dataset`, or cancel or reject the jobs.",
        )


def _email(peer: str | Peer) -> str:
    return peer if isinstance(peer, str) else str(peer.email)
