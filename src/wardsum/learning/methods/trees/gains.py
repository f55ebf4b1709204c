"""How much each column helped the trees."""

from wardsum.learning.findings import Findings, TextTable, text_table


class Gains(Findings):
    trees: int
    # By column, the largest first: its share of all that the splits gained on the training loss.
    shares: dict[str, float]

    def tables(self) -> list[TextTable]:
        rows = ([name, f"{share:.0%}"] for name, share in self.shares.items() if share)
        return [text_table("What the trees rely on", ["Column", "Share of the gain"], rows)]

    def summary(self) -> dict[str, object]:
        return {"trees": self.trees, "tree_importance": self.shares}
