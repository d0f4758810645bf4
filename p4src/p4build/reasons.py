"""The punt and drop reasons, written out for P4 and for C."""

from pathlib import Path

from fibmirror.pipeline.reasons import COUNT, DROP_BIT, PuntClass, Reason

ROOT = Path(__file__).resolve().parents[2]
_NOTICE = "// Generated from controller/fibmirror/pipeline/reasons.py by `make p4`.\n"


def files() -> dict[Path, str]:
    p4 = ",\n".join(f"    {reason.name} = {reason.value}" for reason in Reason)
    c = "".join(f"    REASON_{reason.name} = {reason.value},\n" for reason in Reason)
    return {
        ROOT / "p4src/reasons.p4": (
            f"{_NOTICE}\nconst bit<32> REASON_COUNT = {COUNT};\n"
            f"#define REASON_DROP_POSITION {DROP_BIT.bit_length() - 1}\n\n"
            f"enum bit<8> Reason {{\n{p4}\n}}\n\n{_classes()}"
        ),
        ROOT / "linux-ref/xdp/reasons.h": (
            f"// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause\n{_NOTICE}#pragma once\n\n"
            f"enum {{\n    REASON_COUNT = {COUNT},\n    REASON_DROP_BIT = {DROP_BIT},\n}};\n\n"
            f"enum reason {{\n{c}}};\n"
        ),
    }


def _classes() -> str:
    """What the constant entries of the verdict table are made from. TRANSIT is their default."""
    lines = [f"#define PUNT_CLASS_COUNT {len(PuntClass)}"]
    lines += (f"#define CLASS_{each.name} {each.value}" for each in PuntClass)
    for reason in (Reason.SAME_LINK, Reason.TOO_BIG):
        lines.append(f"#define CLASS_OF_{reason.name} CLASS_{reason.punt_class.name}")
    for each in (PuntClass.CONTROL, PuntClass.EXCEPTION):
        members = (reason.name for reason in Reason if reason.punt_class is each)
        entries = "".join(f" \\\n    ENTRY(Reason.{name}, CLASS_{each.name})" for name in members)
        lines.append(f"\n#define {each.name}_REASONS(ENTRY){entries}")
    return "\n".join(lines) + "\n"


def write() -> None:
    for path, text in files().items():
        if not path.exists() or path.read_text() != text:
            path.write_text(text)
