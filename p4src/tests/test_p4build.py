import shutil
import subprocess
import sys
from dataclasses import fields

import pytest

from fibmirror.compiler import bmv2, sources, tofino, tofino_tables
from fibmirror.compiler.tofino import TofinoBuild
from fibmirror.errors import FibmirrorError
from fibmirror.pipeline import actions
from fibmirror.pipeline.declaration import Pool
from fibmirror.pipeline.features import EVERY_FEATURE, Feature
from fibmirror.targets.p4runtime import program
from p4build import definitions, report

HAS_P4C = shutil.which("p4c") is not None
needs_p4c = pytest.mark.skipif(not HAS_P4C, reason="p4c is not on PATH")
needs_tofino = pytest.mark.skipif(
    not (HAS_P4C and tofino.available("p4c")), reason="no p4c with the Tofino back end is on PATH"
)
every_build = pytest.mark.parametrize("build", tofino.BUILDS, ids=lambda build: build.name)

FABRIC = {
    "main.ipv4_routes": 64_000,
    "main.ipv6_routes": 16_000,
    "nexthops": 4_000,
    "adjacencies": 4_000,
    "policies": 1_000,
    "tunnels": 1_000,
}
ON_NO_TOFINO = Feature.SOURCE_LOOKUP | Feature.BRIDGES | Feature.ONE_ARMED | Feature.PROXY_NDP
# The parameters that only those features and XDP's hash have.
LEFT_OUT = {
    actions.Routed: {"bridge_port", "proxy_ndp", "linux_seed"},
    actions.Forward: {"gateway", "subnet", "netmask"},
}
PROMISED = {
    "tofino1-fabric": (
        FABRIC,
        Feature.OTHER_TABLES
        | Feature.SOURCE_ROUTES
        | Feature.HEADEND
        | Feature.ENDPOINTS
        | Feature.INSPECTION,
    ),
    "tofino2-fabric": (
        FABRIC,
        EVERY_FEATURE & ~(ON_NO_TOFINO | Feature.FIREWALL | Feature.TRAFFIC),
    ),
    "tofino1-edge": ({"main.ipv4_routes": 400_000}, Feature.INSPECTION),
    "tofino2-edge": ({"main.ipv4_routes": 1_000_000}, Feature.INSPECTION | Feature.TRAFFIC),
    "tofino1-internet": (
        {"main.ipv4_routes": 440_000, "main.ipv6_routes": 185_000, "main.ipv6_long_routes": 1000},
        Feature.INSPECTION,
    ),
    "tofino2-internet": (
        {"main.ipv4_routes": 1_400_000, "main.ipv6_routes": 340_000, "main.ipv6_long_routes": 4000},
        Feature.INSPECTION,
    ),
    "tofino2-border": (
        {"main.ipv4_routes": 500_000, "ipv4_firewall": 1500, "ipv4_source_sets": 16_000},
        Feature.INSPECTION | Feature.FIREWALL,
    ),
}

ACL = """
control Custom(in Headers hdr, inout Metadata meta) {
    action deny() { meta.screened = Reason.BLACKHOLE; }
    table acl {
        key = { meta.flow.destination_port: exact @name("port"); }
        actions = { deny; NoAction; }
    }
    apply { acl.apply(); }
}
"""

# Gives, as its output, the folder `made` that stands beside it.
FAULTY_P4C = """#!/bin/sh
echo tofino-tna
while [ $# -gt 0 ]; do [ "$1" = -o ] && cp -r "${0%/*}/made/pipe" "$2"; shift; done
exit 0
"""


@pytest.fixture
def tree(tmp_path):
    return shutil.copytree(sources.P4SRC, tmp_path / "my tree")


def replace(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def p4build(*words):
    command = [sys.executable, "-m", "p4build", *words]
    return subprocess.run(command, capture_output=True, text=True)


def test_the_generated_definitions_are_current():
    for path, text in definitions.files().items():
        assert path.read_text() == text, "run `python -m p4build definitions`"


def test_the_shipped_pipeline_was_compiled_from_this_source():
    shipped = (program.BMV2 / program.SOURCE_HASH).read_text().strip()
    assert shipped == sources.digest("bmv2"), "run `make p4`"


@every_build
def test_the_tofino_fit_was_measured_on_this_source(build):
    recorded = (build.folder / program.SOURCE_HASH).read_text().strip()
    assert recorded == build.digest(), "run `make tofino`"


def test_the_tofino_report_is_current():
    assert report.PATH.read_text() == report.text(), "run `make tofino`"


def test_a_hash_follows_the_code_that_its_build_compiles(tree):
    fabric, edge = TofinoBuild("tofino1", "fabric"), TofinoBuild("tofino1", "edge")
    replace(tree / "verdict.p4", "// Chooses the one reason", "\n// Picks the only reason")
    assert (fabric.digest(tree), edge.digest(tree)) == (fabric.digest(), edge.digest())
    replace(tree / "policies.p4", "meta.view != 0", "meta.view != 1")
    assert fabric.digest(tree) != fabric.digest()
    assert edge.digest(tree) == edge.digest()
    replace(tree / "verdict.p4", "meta.colour != 0", "meta.colour != 1")
    assert edge.digest(tree) != edge.digest()


@pytest.mark.parametrize(
    ("target", "defines"),
    [("bmv2", ()), *(("tofino", build.defines) for build in tofino.BUILDS)],
    ids=["bmv2", *(build.name for build in tofino.BUILDS)],
)
def test_most_lines_that_a_target_compiles_are_shared(target, defines):
    shared, lines = report.shared_lines(target, defines=defines)
    assert 0.7 <= shared / lines < 1


def test_only_lines_of_code_that_are_compiled_count_as_shared(tree):
    shared, lines = report.shared_lines("bmv2", tree)
    with (tree / "custom.p4").open("a") as file:
        file.write("// A comment.\n\n#if 0\nconst bit A = 0;\n#endif\nconst bit B = 0;\n")
    with (tree / "bmv2/profile.p4").open("a") as file:
        file.write("#define C 0\n")
    assert report.shared_lines("bmv2", tree) == (shared + 1, lines + 2)


@every_build
def test_a_profile_has_the_sizes_and_features_that_it_promises(build):
    sizes, features = PROMISED[build.name]
    p4info = report.p4info_of(build)
    assert {table: n for table, n in sizes.items() if report.size(p4info, table) < n} == {}
    assert report.features(p4info) == features


def test_bmv2_has_every_feature_and_room_for_a_thousand_tenants():
    p4info = program.P4Program.load().p4info
    assert report.features(p4info) == EVERY_FEATURE
    for table in ("other.ipv4_routes", "other.ipv6_routes", "policies"):
        assert report.size(p4info, table) >= 102_000
    for table in ("interfaces", "local_sids", "ipv4_vrf_screen"):
        assert report.size(p4info, table) >= 4_000
    cells = {counter.preamble.alias: counter.size for counter in p4info.counters}
    assert cells["interface_packets"] == Pool.INTERFACE.size
    assert cells["sid_packets"] == Pool.SID.size


@every_build
def test_tofino_has_the_actions_that_the_controller_writes(build):
    kinds = [each for each in vars(actions).values() if isinstance(each, type)]
    known = {kind.name(): kind for kind in kinds if issubclass(kind, actions.Action)}
    checked = set()
    for action in report.p4info_of(build).actions:
        if kind := known.get(action.preamble.name.rpartition(".")[2]):
            wanted = {each.name for each in fields(kind)} - LEFT_OUT.get(kind, set())
            if kind is actions.Routed and Feature.FIREWALL not in PROMISED[build.name][1]:
                wanted -= {"firewall", "zone", "checks_source"}
            assert {param.name for param in action.params} == wanted
            checked.add(kind)
    assert {actions.Routed, actions.UseNexthop, actions.Via, actions.Forward} <= checked


@needs_p4c
def test_a_users_tree_compiles_to_the_shipped_tables_and_its_own(tree, tmp_path):
    (tree / "custom.p4").write_text(ACL)
    done = p4build("bmv2", "--source", tree, "--out", tmp_path / "new/out")
    assert done.returncode == 0, done.stderr
    built, shipped = program.P4Program.load(tmp_path / "new/out"), program.P4Program.load()
    added = [table for table in built.p4info.tables if table not in shipped.p4info.tables]
    assert [table.preamble.alias for table in added] == ["acl"]
    assert len(built.p4info.tables) == len(shipped.p4info.tables) + 1
    assert all(action in built.p4info.actions for action in shipped.p4info.actions)
    assert built.cookie != shipped.cookie


@needs_p4c
def test_a_tree_that_does_not_compile_leaves_the_last_build(tree, tmp_path):
    out = shutil.copytree(program.BMV2, tmp_path / "out")
    (tree / "custom.p4").write_text("control Custom(")
    with pytest.raises(FibmirrorError, match="could not compile"):
        bmv2.build("p4c", out, tree)
    assert program.P4Program.load(out) == program.P4Program.load()


@needs_tofino
@pytest.mark.long
def test_the_same_stages_fit_tofino(tmp_path):
    build = TofinoBuild("tofino1", "edge")
    try:
        used, stages = tofino.build("p4c", build, tmp_path).resources["Stages"]
    except tofino.FaultyCompiler as fault:
        pytest.skip(str(fault))
    assert used <= stages == 12
    for name in ("pipe/tofino.bin", "pipe/context.json", "bfrt.json"):
        assert (tmp_path / name).stat().st_size > 0
    assert (tmp_path / program.P4INFO).read_text() == (build.folder / program.P4INFO).read_text()


def test_a_parser_without_branches_is_refused_and_leaves_no_binary(tmp_path):
    made = tmp_path / "made/pipe"
    made.mkdir(parents=True)
    (made / "tofino.bin").touch()
    p4c = tmp_path / "p4c"
    p4c.write_text(FAULTY_P4C)
    p4c.chmod(0o755)
    assembly = made / "fibmirror.bfa"
    choice, rest = "      match: [ half ]\n", "deparser ingress:\nstage 0:\n      match: [ W0 ]\n"
    assembly.write_text(f"parser ingress:\n{choice}      *:\n{rest}")
    tofino.check_parser("p4c", made.parent)
    assembly.write_text(f"parser ingress:\n      *:\n{rest}")
    with pytest.raises(tofino.FaultyCompiler, match="left out every branch of the parser"):
        tofino.build(str(p4c), tofino.BUILDS[0], tmp_path / "out")
    assert not list(tmp_path.glob("out/**/*.bin"))


def context_with(slots=33 * 1024, subtrees=2048, entries=512):
    def placed(*sizes, **more):
        stages = [{"size": each} for each in sizes]
        return {"match_attributes": {"stage_tables": stages, **more}}

    key = [{"match_type": "exact", "bit_width": 12}, {"match_type": "lpm", "bit_width": 32}]
    atcam = {"number_partitions": 1024, "units": [placed(1024), placed(slots - 1024)]}
    alpm = placed(
        match_type="algorithmic_lpm",
        atcam_table={"match_attributes": atcam},
        pre_classifier=placed(subtrees) | {"match_key_fields": key},
        bins_per_partition=33,
        max_subtrees_per_partition=2,
        atcam_subset_width=16,
        shift_granularity=1,
    )
    acl = placed(256, entries - 256, match_type="ternary") | {"size": 512, "match_key_fields": key}
    tables = {"Ingress.main.ipv4_routes": alpm, "acl": acl}
    return {"tables": [{"name": name, "table_type": "match", **x} for name, x in tables.items()]}


def test_the_shape_of_an_algorithmic_table_is_read_from_a_build_that_has_all_its_memory():
    tofino.check_memory(tofino.BUILDS[0], context_with())
    shape = tofino_tables.AlpmShape(32, 1024, 32, 2, 16, 1)
    assert tofino_tables.alpm_shapes(context_with()) == {"main.ipv4_routes": shape}


@pytest.mark.parametrize(
    ("lacking", "message"),
    [
        ({"slots": 32768}, "ipv4_routes has memory for 32,768 of its 33,792 slots"),
        ({"subtrees": 1536}, "ipv4_routes has memory for 1,536 of its 2,048 subtrees"),
        ({"entries": 511}, "acl has memory for 511 of its 512 entries"),
    ],
)
def test_a_build_with_only_part_of_a_table_is_refused(lacking, message):
    with pytest.raises(FibmirrorError, match=message):
        tofino.check_memory(tofino.BUILDS[0], context_with(**lacking))


def test_a_users_tree_never_overwrites_the_shipped_pipeline(tree):
    done = p4build("bmv2", "--source", tree)
    assert done.returncode == 2
    assert "--source needs --out" in done.stderr


def test_a_folder_that_is_not_a_tree_is_named(tmp_path):
    with pytest.raises(FibmirrorError, match=r"has no bmv2/fibmirror\.p4"):
        bmv2.build("p4c", tmp_path / "out", tmp_path)


def test_a_missing_compiler_is_named(tmp_path):
    with pytest.raises(FibmirrorError, match="no-such-p4c is not on PATH"):
        tofino.build("no-such-p4c", tofino.BUILDS[0], tmp_path)
