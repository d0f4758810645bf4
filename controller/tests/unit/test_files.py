"""The files that an operator writes: the settings, and the tenants."""

import json
import re
from pathlib import Path

import pytest

from fibmirror.config import settings
from fibmirror.config.options import Options
from fibmirror.errors import FibmirrorError
from fibmirror.provision.tenants import specs

ROOT = Path(__file__).parents[3]
SETTINGS = """\
port = ["eth0", "eth1"]  # über
no-offload = "red"
trie_mib = 64
stale-after = 30
token-file = "token"
[capacity]
main.ipv4_routes = 10
"other.ipv6_routes" = 20
"""
TENANT = """\
[[tenants]]
name = "red"
port = "eth1"
vlan = 100
sid = "FC00:1:0::100"
addresses = ["10.1.0.1/24"]
"""


@pytest.fixture
def file(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "file.toml").write_bytes(text.encode(encoding))
        return tmp_path / "file.toml"

    return write


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_settings_are_read_however_they_were_saved(file, tmp_path, encoding, newline):
    assert settings.read(file(SETTINGS.replace("\n", newline), encoding)) == {
        "ports": ["eth0", "eth1"],
        "no_offload": ["red"],
        "trie_mib": 64,
        "stale_after": 30,
        "token_file": str(tmp_path / "token"),
        "capacities": ["main.ipv4_routes=10", "other.ipv6_routes=20"],
    }


def test_big_endian_utf16_is_read(file):
    assert settings.read(file("\ufeff" + SETTINGS, "utf-16-be")) == settings.read(file(SETTINGS))


@pytest.mark.parametrize(
    ("data", "line"),
    [(b"\x7fELF\2\xb0", 1), (b"\n# \xfcber", 2), (b"\xef\xbb\xbf\n\n\xfc", 3)],
    ids=["binary", "latin-1", "after a byte order mark"],
)
def test_a_file_that_is_not_text_is_refused_with_its_line(tmp_path, data, line):
    (tmp_path / "file.toml").write_bytes(data)
    with pytest.raises(FibmirrorError, match=f"file.toml, line {line}: not UTF-8 text; save"):
        settings.read(tmp_path / "file.toml")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('ports = ["eth0"]', "'ports' is not a setting; did you mean port?"),
        ("punt_rat = 1", "did you mean punt-rate?"),
        ('trie-mib = "64"', "trie-mib must be a whole number, not '64'"),
        ("trie-mib = true", "must be a whole number"),
        ('bypass-netfilter = "no"', "must be true or false"),
        ("port = [1]", "must be a list of strings"),
        ("capacity = 5", "must be a table"),
        pytest.param("capacity" + ".a" * 1100 + " = 1", "nested over", id="deep"),
        pytest.param("target = 0x" + "f" * 5000, "over 64 bits", id="huge"),
        ("trie-mib = 8\ntrie_mib = 9", "set twice"),
        ('target = "xdp"\nport = eth0', "line 2"),
        ('target =\xa0"xdp"', r"column 9); found '\xa0"),
        ("target = \u201cxdp\u201d", r"found '\u201cxdp"),
        ('```toml\ntarget = "xdp"\n```', "found '```toml'"),
    ],
)
def test_a_bad_setting_is_named(file, text, words):
    with pytest.raises(FibmirrorError, match=f"file.toml.*{re.escape(words)}"):
        settings.read(file(text))


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"stale_after": float("nan")}, "--stale-after must be from 0"),
        ({"punt_rate": -1}, "--punt-rate must be from 0"),
        ({"device_id": 1}, "--device-id is for P4 targets"),
        ({"target": "bmv2", "trie_mib": 8}, "--trie-mib is for xdp"),
        ({"target": "bmv2", "server": "sde"}, "--server is for tofino"),
        ({"target": "bmv2", "cpu_port": 7, "ports": ("swp1=7",)}, "CPU port"),
        ({"target": "bmv2", "ports": ("swp1=1/0",)}, "not NAME=NUMBER"),
        ({"target": "bmv2", "entries": ROOT / "README.md"}, "give --pipeline"),
        ({"target": "tofino", "pipeline": ROOT / "README.md"}, "is not a folder"),
        ({"target": "tofino", "tls_key": ROOT / "README.md"}, "needs --tls-cert"),
        ({"capacities": (("nexthop", 1),)}, "did you mean nexthops"),
        ({"capacities": (("nexthops", 1), ("nexthops", 2))}, "once"),
        ({"metrics": "9750"}, "not HOST:PORT"),
    ],
)
def test_options_that_make_no_sense_are_refused(fields, words):
    with pytest.raises(FibmirrorError, match=words):
        Options(**{"target": "xdp", "ports": ()} | fields)


@pytest.mark.parametrize("target", ["xdp", "bmv2", "tofino"])
def test_every_target_goes_stale_unless_told_otherwise(target):
    assert Options(target, ()).stale_after == 30
    assert Options(target, (), stale_after=0).stale_after == 0


def test_a_tenants_addresses_take_one_form(file):
    route = 'routes = [{ destination = "FD02:0::1", segments = ["FC00:2::0100"] }]'
    (tenant,) = specs.read(file(TENANT + route)).tenants
    assert (tenant.sid, tenant.link_name) == ("fc00:1::100", "eth1.100")
    assert (tenant.routes[0].destination, tenant.first_segments) == ("fd02::1/128", {"fc00:2::100"})


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ("vlna = 3", "tenants[0]: 'vlna' is not a key here; did you mean vlan?"),
        ('table = "7"', "tenants[0].table: Input should be a valid integer, without quotes"),
        ("table = 254", "the kernel's own"),
        ('link = "../all"', "cannot name a link"),
        ('tunnel_source = "fc00::1"', "put it above the first [[tenants]]"),
        ('routes = [{ destination = "10.2.0.1/24", via = "10.1.0.2" }]', "write 10.2.0.0/24"),
        ('routes = [{ destination = "10.2.0.0/24", via = "10.5.0.2" }]', "in no subnet"),
        ('routes = [{ destination = "10.1.0.0/24", segments = ["::1"] }]', "is a subnet"),
        ('routes = [{ destination = "10.2.0.0/24", segments = ["10.0.0.1"] }]', "is not IPv6"),
        ('routes = [{ destination = "10.2.0.0/24", segments = ["::1", "::2"] }]', "set ipv4_only"),
        ('ipv4_only = true\nroutes = [{ destination = "::/0", segments = ["::1"] }]', "is IPv6"),
        (TENANT, "the name red is given 2 times"),
    ],
)
def test_a_bad_tenant_is_named(file, more, words):
    with pytest.raises(FibmirrorError, match=f"file.toml: .*{re.escape(words)}"):
        specs.read(file(TENANT + more))


def test_an_empty_file_does_not_mean_no_tenants(file):
    with pytest.raises(FibmirrorError, match=r"no tenants; .*`tenants = \[\]`"):
        specs.read(file(""))
    assert specs.read(file("tenants = []")).tenants == []


def test_the_manuals_files_are_valid(file):
    for page, read in (("gateway", specs.read), ("operating", settings.read)):
        (text,) = re.findall("```toml\n(.*?)```", (ROOT / f"docs/{page}.md").read_text(), re.S)
        assert read(file(text))


def test_the_manuals_entries_suit_the_example_that_it_names():
    (text,) = re.findall("```json\n(.*?)```", (ROOT / "docs/own-p4.md").read_text(), re.S)
    source = (ROOT / "examples/acl/custom.p4").read_text()
    for entry in json.loads(text)["table_entries"]:
        assert f"action {entry['action_name']}(" in source
        assert not (entry.get("default_action") and "const default_action" in source)
        assert all(f'@name("{field}")' in source for field in entry.get("match", ()))


def test_the_manual_quotes_the_source_as_it_is():
    files = ("controller/fibmirror", "*.py"), ("p4src", "*.p4"), ("linux-ref/xdp", "*.h")
    source = " ".join(
        w for d, g in files for f in (ROOT / d).rglob(g) for w in f.read_text().split()
    )
    page = ROOT / "docs/contributing/adding-a-table.md"
    quotes = re.findall("```\\w+\n(.*?)```", page.read_text(), re.S)
    assert len(quotes) == 5
    assert [quote for quote in quotes if " ".join(quote.split()) not in source] == []
