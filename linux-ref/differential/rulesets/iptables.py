"""Generates a ruleset for iptables-nft, whose matches reach the kernel as those of xtables."""

from differential.rulesets.nft import Generated, RulesetLine
from differential.rulesets.scene import GROUPS, SIZES, TRANSPORT_PORTS, TTLS, Scene
from differential.rulesets.witness import GROUP

_HOOKS = {"raw": "PREROUTING", "mangle": "POSTROUTING", "filter": "FORWARD"}
_ICMP_TYPES = "echo-request", "port-unreachable"


def generate(scene: Scene, family: int, *, stateful: bool) -> Generated:
    made, rng = Generated(), scene.rng
    for table in ("filter", *rng.sample(("raw", "mangle"), rng.randint(0, 2))):
        hook, policy = _HOOKS[table], "DROP" if scene.chance(0.15) else "ACCEPT"
        made.lines += map(RulesetLine, (f"*{table}", f":{hook} {policy}", ":own -"))
        # P4Runtime must pass.
        made.lines.append(
            RulesetLine(f"-A {hook} {'-o' if table == 'mangle' else '-i'} lo -j ACCEPT")
        )
        for chain in rng.choices((hook, hook, "own"), k=rng.randint(1, 10)):
            tests = _tests(scene, family, table, stateful and table != "raw")
            made.stateful |= "state" in tests
            targets = ["-j ACCEPT", "-j DROP", "-j DROP", "-j RETURN", ""]
            targets += ["-j own", "-j own", "-g own"] * (chain == hook)
            targets += ["-j CT --notrack", "-j NOTRACK"] * (table == "raw")
            target = rng.choice(targets)
            if scene.chance(0.12):
                made.lines.append(
                    RulesetLine(f"-A {chain} {tests} -j NFLOG --nflog-group {GROUP}", True)
                )
                others = [
                    "-m limit --limit 10000/s --limit-burst 10000 -j DROP",
                    "-j MARK --set-mark 5",
                ]
                # An even length. The id would not do, since the router's own ICMP has a random one.
                others += ["-m u32 --u32 0&1=0 -j DROP", *["-j REJECT"] * (table == "filter")]
                target = rng.choice(others)
            made.tracks |= "TRACK" in target.upper()
            made.lines.append(RulesetLine(f"-A {chain} {tests} {target}"))
        made.lines.append(RulesetLine("COMMIT"))
    if stateful and scene.chance(0.3):
        rules = (
            f"-A PREROUTING -d {scene.network(family)} -j DNAT --to {scene.host(family)}",
            f"-A POSTROUTING -s {scene.network(family)} -j SNAT --to {scene.host(family)}",
            f"-A POSTROUTING -s {scene.network(family)} -j MASQUERADE",
        )
        made.lines += map(RulesetLine, ("*nat", rng.choice(rules), "COMMIT"))
        made.stateful = True
    made.tracks |= made.stateful
    return made


def _tests(scene: Scene, family: int, table: str, stateful: bool) -> str:
    rng, ipv4 = scene.rng, family == 4

    def negated() -> str:
        return "! " if scene.chance(0.25) else ""

    def span(among: tuple[int, ...]) -> str:
        return ":".join(map(str, sorted(rng.sample(among, 2))))

    link, port, ports = (
        rng.choice((*scene.links, "e+")),
        rng.choice(TRANSPORT_PORTS),
        TRANSPORT_PORTS,
    )
    inward = table == "raw" or (table == "filter" and scene.chance(0.5))
    transport, icmp = rng.choice(("-p tcp", "-p udp")), "icmp" if ipv4 else "icmpv6"
    side = rng.choice(("--sports", "--dports", "--ports"))
    ttl = "-m ttl --ttl" if ipv4 else "-m hl --hl"
    kinds = [
        (f"{negated()}-s {scene.network(family)}", f"{negated()}-d {scene.network(family)}"),
        (f"{negated()}-{'i' if inward else 'o'} {link}",),
        (
            *(f"{transport} {negated()}--dport {port}", f"{transport} --sport {span(ports)}"),
            f"{transport} -m multiport {negated()}{side} {port},{span(ports)}",
            *(f"-p tcp {negated()}--syn", "-p tcp --tcp-flags ALL NONE", f"{negated()}{transport}"),
            f"-p {icmp} {negated()}--{icmp}-type {rng.choice(_ICMP_TYPES)}",
        ),
        (
            f"-m iprange {negated()}--{rng.choice(('src', 'dst'))}-range {scene.span(family)}",
            f"-m length {negated()}--length {span(SIZES)}",
            f"{ttl}-{rng.choice(('eq', 'lt', 'gt'))} {rng.choice(TTLS)}",
            *(f"-m dscp {negated()}--dscp-class EF", f"-m tos {negated()}--tos 0x10/0x3f"),
            *(f"-m mark {negated()}--mark 5/7", f"-m addrtype {negated()}--dst-type LOCAL"),
            f"-m devgroup {negated()}--{'src' if inward else 'dst'}-group {rng.choice(GROUPS)}",
            *("-m comment --comment words", "-m pkttype --pkt-type unicast"),
            f"{negated()}-f" if ipv4 else "-m frag",
        ),
    ]
    if stateful:
        states = rng.choice(("NEW", "INVALID", "RELATED,ESTABLISHED", "UNTRACKED", "DNAT"))
        kinds.append(
            (f"-m conntrack {negated()}--ctstate {states}", "-m state --state ESTABLISHED,RELATED")
        )
    return " ".join(rng.choice(kind) for kind in rng.sample(kinds, rng.choice((1, 1, 2, 3))))
