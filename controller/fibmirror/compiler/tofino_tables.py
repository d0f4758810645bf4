"""Reads, from the context that the compiler writes for the driver, what each table was given."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

Context = dict[str, Any]


@dataclass(frozen=True)
class AlpmShape:
    """The dimensions of an algorithmic LPM table."""

    key_bits: int
    partitions: int
    depth: int  # the slots of a partition
    subtrees: int  # in each partition
    subset_bits: int  # how much of the key a slot holds, from its subtree's root down
    granularity: int  # a slot can start only at every so many bits

    @property
    def slots(self) -> int:
        return self.partitions * self.depth


def alpm_shapes(context: Context) -> dict[str, AlpmShape]:
    """By the last two words of each table's name."""
    shapes = {}
    for table, match in _matching(context):
        if match["match_type"] == "algorithmic_lpm":
            fields = match["pre_classifier"]["match_key_fields"]
            shapes[".".join(table["name"].split(".")[-2:])] = AlpmShape(
                key_bits=sum(each["bit_width"] for each in fields if each["match_type"] == "lpm"),
                partitions=match["atcam_table"]["match_attributes"]["number_partitions"],
                depth=match["bins_per_partition"] - 1,  # the driver keeps one for replacements
                subtrees=match["max_subtrees_per_partition"],
                subset_bits=match["atcam_subset_width"],
                granularity=match["shift_granularity"],
            )
    return shapes


def shortfalls(context: Context) -> Iterator[str]:
    """Names the tables that have memory for fewer entries than the driver is told."""
    for table, match in _matching(context):
        if match["match_type"] == "algorithmic_lpm":
            slots = match["atcam_table"]["match_attributes"]
            partitions = slots["number_partitions"]
            parts = [
                ("slots", slots["units"], partitions * match["bins_per_partition"]),
                (
                    "subtrees",
                    [match["pre_classifier"]],
                    partitions * match["max_subtrees_per_partition"],
                ),
            ]
        elif match["match_type"] in ("exact", "ternary") and table["match_key_fields"]:
            parts = [("entries", [table], table["size"])]
        else:
            continue
        for what, pieces, needed in parts:
            stages = (stage for x in pieces for stage in x["match_attributes"]["stage_tables"])
            if (given := sum(stage["size"] for stage in stages)) < needed:
                yield f"{table['name']} has memory for {given:,} of its {needed:,} {what}"


def _matching(context: Context) -> Iterator[tuple[Context, Context]]:
    return ((x, x["match_attributes"]) for x in context["tables"] if x["table_type"] == "match")
