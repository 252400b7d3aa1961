//! The agent's nftables rules, which do for VIFs' Linux bridges what iptables cannot.
//!
//! The `inet` table stays in force while the agent is stopped, but must not override the zones of
//! another agent, which would never remove it. So each bridge is *released* from it by the first
//! packet that shows the agent's iptables rules to be gone. And since old credits would hold a
//! network back for good, they give way to standing rates when their lease runs out.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use agent_pipeline::firewall::drops::{Reason, SAMPLING};
use agent_pipeline::firewall::iptables::log::{GROUP, SAMPLE_GROUP};
use agent_pipeline::firewall::iptables::{Allowance, Grant, MARK_WITNESS};
use agent_pipeline::firewall::log::RateLimit;
use neutron_types::{LocalVlan, PortId};
use nix::libc;

use super::nftables::{Batch, Statement};

pub(super) const LEASE: Duration = Duration::from_secs(60);
/// Ahead of reassembly, which is at -400. The `raw` table comes after it.
const BEFORE_REASSEMBLY: i32 = -450;
const AFTER_RAW: i32 = -290;
const AFTER_FILTERING: i32 = 10;
/// The status bit of a connection that is on record.
const CONFIRMED: u32 = 8;

/// The set of the bridges whose networks' credits are fresh.
const LEASED: &str = "leased";
/// The set of the bridges that another agent has taken over.
const RELEASED: &str = "released";

/// The ports behind Linux bridges. Those that iptables filters have a network and a zone.
pub(super) type Ports = BTreeMap<PortId, Option<(LocalVlan, u16)>>;

/// The sets that count, for each link, the frames that were dropped for their type, and those of them
/// that a rate limit kept from being logged.
pub(super) const DROPPED: &str = "dropped";
pub(super) const UNLOGGED: &str = "unlogged";
/// How long a link's counter lasts after its last frame.
const COUNTER_LEASE: Duration = Duration::from_secs(7 * 24 * 3600);

/// Who is told of the frames that are dropped for their type.
#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Reporting {
    pub(super) is_sampled: bool,
    pub(super) log_limit: Option<RateLimit>,
    pub(super) logged: Vec<PortId>,
}

pub(super) fn opened_counter(vlan: LocalVlan) -> String {
    format!("opened-{vlan}")
}

pub(super) fn refused_counter(vlan: LocalVlan) -> String {
    format!("refused-{vlan}")
}

/// Rewrites both tables. The `counters` that exist keep their values.
pub(super) fn write(
    batch: &mut Batch,
    ports: &Ports,
    permitted_ethertypes: &BTreeSet<u16>,
    grant: &Grant,
    counters: BTreeSet<&str>,
    reporting: Option<&Reporting>,
) {
    batch.table(libc::NFPROTO_INET);
    for (set, is_filtered) in [("filtered", true), ("unfiltered", false)] {
        let those = ports.iter().filter(|(_, tracking)| tracking.is_some() == is_filtered);
        let bridges: Vec<_> = those.map(|(&id, _)| bridge(id)).collect();
        batch.links(set, &bridges, None);
        if is_filtered {
            batch.links(LEASED, &bridges, Some(LEASE));
        }
    }
    releases(batch);
    zones(batch, ports);
    accounts(batch, grant, counters);
    if !grant.credits.is_empty() {
        charges(batch, ports);
    }
    batch.table(libc::NFPROTO_BRIDGE);
    batch.chain("refuse");
    if let Some(reporting) = reporting {
        reports(batch, reporting);
    }
    batch.rule("refuse", [Statement::drop()]);
    bypasses(batch, ports, permitted_ethertypes);
}

pub(super) fn remove(batch: &mut Batch) {
    batch.delete_table(libc::NFPROTO_INET);
    batch.delete_table(libc::NFPROTO_BRIDGE);
}

fn bridge(id: PortId) -> String {
    format!("qbr{}", id.prefix(11))
}

fn input() -> Statement {
    Statement::meta(libc::NFT_META_IIFNAME)
}

fn filtered(ports: &Ports) -> impl Iterator<Item = (PortId, LocalVlan, u16)> {
    ports.iter().filter_map(|(&id, tracking)| tracking.map(|(vlan, zone)| (id, vlan, zone)))
}

/// Takes the witness's bit off each packet again, and releases a bridge whose packet has none.
fn releases(batch: &mut Batch) {
    batch.links(RELEASED, &[], None);
    batch.hook("witness", libc::NF_INET_PRE_ROUTING, AFTER_RAW);
    let mark = |mask: u32| Statement::meta(libc::NFT_META_MARK).masked(&mask.to_ne_bytes());
    let is_witnessed = mark(MARK_WITNESS).differs_from(&[0; 4]);
    let clear = mark(!MARK_WITNESS).store_in(libc::NFT_META_MARK);
    batch.rule("witness", [input().equals(b"qbr"), is_witnessed, clear, Statement::accept()]);
    for set in ["filtered", "unfiltered"] {
        batch.rule("witness", [input().among(set), input().add_to(RELEASED)]);
    }
}

/// Keeps unfiltered ports out of the tracker, and gives fragments their zone early enough that
/// those of different networks are never joined.
fn zones(batch: &mut Batch, ports: &Ports) {
    batch.hook("zones", libc::NF_INET_PRE_ROUTING, BEFORE_REASSEMBLY);
    batch.chain("fragment");
    batch.rule("zones", [input().among(RELEASED), Statement::accept()]);
    batch.rule("zones", [input().among("unfiltered"), Statement::notrack()]);
    let offset_and_more = Statement::payload(libc::NFT_PAYLOAD_NETWORK_HEADER, 6);
    for (family, is_fragment) in [
        (libc::NFPROTO_IPV4, offset_and_more.masked(&[0x3f, 0xff]).differs_from(&[0; 2])),
        (libc::NFPROTO_IPV6, Statement::has_ipv6_header(libc::IPPROTO_FRAGMENT as u8)),
    ] {
        let family = Statement::meta(libc::NFT_META_NFPROTO).equals(&[family as u8]);
        let onward = Statement::goto("fragment");
        batch.rule("zones", [family, is_fragment, input().among("filtered"), onward]);
    }
    // The kernel datapath floods copies of a packet that share their bytes. A bridge that fragments
    // its copy again would write a new IPv6 fragment id into copies that another bridge has yet to
    // reassemble.
    batch.rule("fragment", [Statement::unshare()]);
    for (id, _, zone) in filtered(ports) {
        let from = input().names(&bridge(id));
        batch.rule("fragment", [from, Statement::set_zone(zone), Statement::accept()]);
    }
}

/// Adds a token bucket for the packets that meet `condition`.
fn draw_if(
    batch: &mut Batch,
    chain: &str,
    condition: Option<Statement>,
    rate: Allowance,
    then: Statement,
) {
    if rate.burst > 0 && rate.per_minute > 0 {
        batch.rule(chain, condition.into_iter().chain([Statement::bucket(rate), then]));
    }
}

fn draw(batch: &mut Batch, chain: &str, size: u64, then: Statement) {
    draw_if(batch, chain, None, Allowance::of(size), then);
}

fn chains_of(vlan: impl std::fmt::Display) -> [String; 2] {
    [format!("credit-{vlan}"), format!("reserve-{vlan}")]
}

fn accounts(batch: &mut Batch, grant: &Grant, mut counters: BTreeSet<&str>) {
    batch.chain("pool");
    draw(batch, "pool", grant.pool, Statement::accept());
    let (standing, has_lapsed) = (grant.standing, || input().not_among(LEASED));
    batch.chain("standing-pool");
    draw_if(batch, "standing-pool", None, standing.pool, Statement::accept());
    for (&vlan, &size) in &grant.credits {
        let (opened, refused) = (opened_counter(vlan), refused_counter(vlan));
        for name in [&opened, &refused] {
            if !counters.remove(name.as_str()) {
                batch.counter(name);
            }
        }
        let [credit, reserve] = chains_of(vlan);
        batch.chain(&credit);
        batch.chain(&reserve);
        let from_pool = Statement::jump("standing-pool");
        draw_if(batch, &credit, Some(has_lapsed()), standing.reserve, Statement::accept());
        draw_if(batch, &credit, Some(has_lapsed()), standing.credit, from_pool);
        batch.rule(&credit, [has_lapsed(), Statement::count(&refused), Statement::drop()]);
        draw(batch, &credit, size, Statement::jump(&reserve));
        batch.rule(&credit, [Statement::count(&refused), Statement::drop()]);
        batch.rule(&reserve, [Statement::count(&opened)]);
        draw(
            batch,
            &reserve,
            grant.reserves.get(&vlan).copied().unwrap_or_default(),
            Statement::accept(),
        );
        batch.rule(&reserve, [Statement::jump("pool")]);
    }
    for name in counters {
        batch.delete_counter(name);
        for chain in name.strip_prefix("opened-").into_iter().flat_map(chains_of) {
            batch.delete_chain(&chain);
        }
    }
}

/// Charges each packet that has passed the filter, and so is about to add an entry to the tracker.
fn charges(batch: &mut Batch, ports: &Ports) {
    batch.chain("charge");
    batch.rule("charge", [input().among(RELEASED), Statement::accept()]);
    for (chain, hook) in [("forward", libc::NF_INET_FORWARD), ("input", libc::NF_INET_LOCAL_IN)] {
        batch.hook(chain, hook, AFTER_FILTERING);
        let is_new = Statement::status().masked(&CONFIRMED.to_ne_bytes()).equals(&[0; 4]);
        batch.rule(chain, [is_new, input().among("filtered"), Statement::goto("charge")]);
    }
    for (id, vlan, _) in filtered(ports) {
        let [credit, _] = chains_of(vlan);
        batch.rule("charge", [input().names(&bridge(id)), Statement::goto(&credit)]);
    }
}

fn links(ports: impl Iterator<Item = PortId>) -> Vec<String> {
    ports.flat_map(|id| ["tap", "qvb"].map(|kind| format!("{kind}{}", id.prefix(11)))).collect()
}

fn to_group() -> Statement {
    Statement::payload(libc::NFT_PAYLOAD_LL_HEADER, 0).masked(&[1, 0]).equals(&[1, 0])
}

/// Counts, samples and logs the frames that are refused. Each link's counter and token bucket is an
/// element of a set, so it outlasts the rewriting of these rules.
fn reports(batch: &mut Batch, Reporting { is_sampled, log_limit, logged }: &Reporting) {
    let log = |group| Statement::log(group, Reason::EtherType.name());
    // A neighbour's flood was addressed to no one.
    batch.rule("refuse", [input().equals(b"qvb"), to_group(), Statement::drop()]);
    batch.register(DROPPED, COUNTER_LEASE);
    batch.rule("refuse", [input().per_link(DROPPED, Statement::counter())]);
    if *is_sampled {
        batch.register("sample-limits", LEASE);
        let is_within_limit = input().per_link("sample-limits", Statement::limit(SAMPLING));
        batch.rule("refuse", [is_within_limit, log(SAMPLE_GROUP)]);
    }
    if let Some(limit) = *log_limit {
        batch.links("logged", &links(logged.iter().copied()), None);
        batch.register("log-limits", LEASE);
        batch.register(UNLOGGED, COUNTER_LEASE);
        let is_logged = || input().among("logged");
        let is_within_limit = input().per_link("log-limits", Statement::limit(limit));
        batch.rule("refuse", [is_logged(), is_within_limit, log(GROUP), Statement::drop()]);
        batch.rule("refuse", [is_logged(), input().per_link(UNLOGGED, Statement::counter())]);
    }
}

/// Closes three ways round a filter. These rules do not expire, as another agent's filters need them too.
fn bypasses(batch: &mut Batch, ports: &Ports, permitted_ethertypes: &BTreeSet<u16>) {
    batch.links("filtered", &links(filtered(ports).map(|(id, ..)| id)), None);
    let has_type = |kind: i32| {
        Statement::payload(libc::NFT_PAYLOAD_LL_HEADER, 12).equals(&(kind as u16).to_be_bytes())
    };
    let output = || Statement::meta(libc::NFT_META_OIFNAME);
    // iptables is not shown a tagged frame, yet a guest takes one with a priority tag for untagged.
    batch.hook("forward", libc::NF_BR_FORWARD, libc::NF_BR_PRI_FILTER_BRIDGED);
    for tag in [libc::ETH_P_8021Q, libc::ETH_P_8021AD] {
        batch.rule(
            "forward",
            [has_type(tag), output().among("filtered"), Statement::goto("refuse")],
        );
    }
    // iptables is shown no protocol but IP. RARP is allowed because it announces a migrated guest.
    let permitted = permitted_ethertypes.iter().map(|&kind| kind.into());
    for kind in [libc::ETH_P_IP, libc::ETH_P_IPV6, libc::ETH_P_ARP].into_iter().chain(permitted) {
        batch.rule("forward", [has_type(kind), Statement::accept()]);
    }
    batch
        .rule("forward", [has_type(libc::ETH_P_RARP), input().equals(b"tap"), Statement::accept()]);
    batch.rule("forward", [output().among("filtered"), Statement::goto("refuse")]);
    // When the bridge takes its own copy of a broadcast, the kernel confirms the connection, even
    // if the filter dropped the packet. Replies would then pass.
    batch.hook("input", libc::NF_BR_LOCAL_IN, libc::NF_BR_PRI_FILTER_BRIDGED);
    for ip in [libc::ETH_P_IP, libc::ETH_P_IPV6] {
        batch.rule(
            "input",
            [has_type(ip), to_group(), input().among("filtered"), Statement::drop()],
        );
    }
}
