//! Reading actions.

use std::net::IpAddr;
use std::str::FromStr;

use super::parse::{DEFAULT_PRIORITY, field_named, unknown_field};
use super::words::{self, Item, Items, number};
use super::{ALGS, Resolver, arguments};
use crate::flow::error::excerpt;
use crate::flow::matches::VLAN_PRESENT;
use crate::flow::wire::{MAX_DEPTH, Reader};
use crate::flow::{
    Action, Controller, Cookie, Ct, CtZone, Field, GroupId, Learn, LearnSource, LearnSpec, Match,
    MeterId, Nat, NatSide, OfPort, ParseFlowError, Subfield, TableId,
};

type Result<T> = std::result::Result<T, ParseFlowError>;

/// Reads what follows `actions=` in a flow.
///
/// Some old spellings depend on the flow's match: `mod_tp_dst` on its protocol, and `mod_vlan_vid`,
/// which first pushes a tag unless the packet is known to have one.
pub fn parse_actions(text: &str, matches: &Match) -> Result<Vec<Action>> {
    read_actions(text, matches, &Resolver::numeric())
}

pub(super) fn read_actions(
    text: &str,
    matches: &Match,
    resolver: &Resolver<'_>,
) -> Result<Vec<Action>> {
    let tci = matches.get_masked(Field::VLAN_TCI).unwrap_or_default().0;
    Parser { matches, resolver, tags: usize::from(tci & VLAN_PRESENT != 0), depth: 0 }.list(text)
}

/// Reads a single action. [`parse_actions`] reads a list.
impl FromStr for Action {
    type Err = ParseFlowError;

    fn from_str(text: &str) -> Result<Self> {
        let [action] = parse_actions(text, &Match::new())?
            .try_into()
            .map_err(|_| ParseFlowError::bad("a single action", text))?;
        Ok(action)
    }
}

struct Parser<'a, 'n> {
    matches: &'a Match,
    resolver: &'a Resolver<'n>,
    /// How many VLAN tags the packet is known to have by now.
    tags: usize,
    depth: usize,
}

impl Parser<'_, '_> {
    fn list(&mut self, text: &str) -> Result<Vec<Action>> {
        let mut actions = Vec::new();
        if text.trim().eq_ignore_ascii_case("drop") {
            return Ok(actions);
        }
        let mut items = Items(text);
        while let Some(item) = items.next()? {
            let name = item.name.to_ascii_lowercase();
            match name.as_str() {
                "mod_vlan_vid" | "mod_vlan_pcp" if self.tags == 0 => {
                    actions.push(Action::push_vlan());
                    self.tags = 1;
                }
                "enqueue" => {
                    let (port, queue) = item.read(|text| {
                        let (port, queue) = text.rsplit_once([':', ','])?;
                        Some((self.resolver.port(port)?, number(queue)?))
                    })?;
                    actions.extend([
                        Action::SetQueue(queue),
                        Action::Output(port),
                        Action::PopQueue,
                    ]);
                    continue;
                }
                _ => {}
            }
            let action = self.action(&name, item)?;
            self.track_tags(&action);
            actions.push(action);
        }
        Ok(actions)
    }

    fn nested(&self, text: &str) -> Result<Vec<Action>> {
        if self.depth == MAX_DEPTH {
            return Err(ParseFlowError::TooDeep);
        }
        Parser { depth: self.depth + 1, ..*self }.list(text)
    }

    fn track_tags(&mut self, action: &Action) {
        match action {
            Action::PushVlan(_) => self.tags += 1,
            Action::PopVlan => self.tags = self.tags.saturating_sub(1),
            Action::SetField(set)
                if set.field() == Field::VLAN_TCI && set.mask() & VLAN_PRESENT != 0 =>
            {
                self.tags = usize::from(set.value() & VLAN_PRESENT != 0);
            }
            _ => {}
        }
    }

    fn action(&self, name: &str, item: Item<'_>) -> Result<Action> {
        let resolver = self.resolver;
        let set = |field| {
            Ok(Action::set(field, item.read(|text| words::constant(field, text, resolver))?))
        };
        match name {
            "output" => item.read(|text| output(text, resolver)),
            "controller" => controller(item.value).map(Action::from),
            "push_vlan" => item.read(number).map(Action::PushVlan),
            "pop_vlan" | "strip_vlan" => item.bare(Action::PopVlan),
            "mod_vlan_vid" | "set_vlan_vid" => item
                .read(|text| words::fitting(Field::VLAN_VID.whole(), text))
                .map(Action::set_vlan),
            "mod_vlan_pcp" | "set_vlan_pcp" => set(Field::VLAN_PCP),
            "set_tunnel" | "set_tunnel64" => set(Field::TUN_ID),
            "mod_dl_src" | "mod_dl_dst" | "mod_nw_src" | "mod_nw_dst" | "mod_nw_tos"
            | "mod_nw_ecn" | "mod_nw_ttl" | "mod_tp_src" | "mod_tp_dst" => {
                set(field_named(&name[4..], self.matches).ok_or_else(|| unknown_field(name))?)
            }
            "set_field" => {
                let (value, name) = item.read(|text| words::split_once(text, "->"))?;
                let field = Field::from_name(name).ok_or_else(|| unknown_field(name))?;
                let (value, mask) =
                    Item { name, value }.read(|text| words::condition(field, text, resolver))?;
                Ok(Action::set_masked(field, value, mask))
            }
            "load" => {
                let (value, dst) = arrow(item)?;
                Ok(Action::load(dst, item.read(|_| words::fitting(dst, value))?))
            }
            "move" => {
                let (src, dst) = arrow(item)?;
                Ok(Action::copy(subfield(src)?, dst))
            }
            "push" => subfield(item.value).map(Action::Push),
            "pop" => subfield(item.value).map(Action::Pop),
            "resubmit" => item.read(|text| resubmit(text, resolver)),
            "ct" => self.ct(item.value).map(Action::from),
            "ct_clear" => item.bare(Action::CtClear),
            "nat" => nat(item.value).map(|nat| Action::Nat(Box::new(nat))),
            "conjunction" => item.read(|text| {
                let (id, clause) = text.split_once(',')?;
                let (clause, clauses) = clause.trim().split_once('/')?;
                Some(Action::conjunction(number(id.trim())?, number(clause)?, number(clauses)?))
            }),
            "learn" => learn(item.value, resolver).map(Action::from),
            "set_queue" => item.read(number).map(Action::SetQueue),
            "pop_queue" => item.bare(Action::PopQueue),
            "dec_ttl" if item.value.is_empty() => Ok(Action::DecTtl),
            "dec_ttl" => item
                .read(|text| words::arguments(text).into_iter().map(number).collect())
                .map(Action::DecTtlTelling),
            "group" => item.read(number).map(GroupId).map(Action::Group),
            "exit" => item.bare(Action::Exit),
            "push_mpls" => item.read(number).map(Action::PushMpls),
            "pop_mpls" => item.read(number).map(Action::PopMpls),
            "set_mpls_label" => set(Field::MPLS_LABEL),
            "set_mpls_tc" => set(Field::MPLS_TC),
            "set_mpls_ttl" => set(Field::MPLS_TTL),
            "dec_mpls_ttl" => item.bare(Action::DecMplsTtl),
            "dec_nsh_ttl" => item.bare(Action::DecNshTtl),
            "encap" => arguments::encap(item.value).map(Action::from),
            "decap" if item.value.is_empty() => Ok(Action::DECAP),
            "decap" => item.read(arguments::packet_type).map(Action::Decap),
            "delete_field" => item.read(Field::from_name).map(Action::DeleteField),
            "fin_timeout" => fin_timeout(item.value),
            "check_pkt_larger" => item.read(|text| {
                let (length, result) = text.split_once(")->")?;
                Some(Action::CheckLarger {
                    length: number(length)?,
                    result: words::subfield(result)?,
                })
            }),
            "multipath" => item.read(arguments::multipath).map(Action::from),
            "bundle" | "bundle_load" => {
                let loads = name == "bundle_load";
                item.read(|text| arguments::bundle(text, loads, resolver)).map(Action::from)
            }
            "sample" => arguments::sample(item.value, resolver).map(Action::from),
            "clear_actions" => item.bare(Action::ClearActions),
            "write_actions" => Ok(Action::WriteActions(self.nested(item.value)?.into())),
            "note" => item.read(words::bytes).map(|bytes| Action::note(&bytes)),
            "clone" => Ok(Action::Clone(self.nested(item.value)?.into())),
            "meter" => item.read(number).map(MeterId).map(Action::Meter),
            "write_metadata" => {
                let (value, mask) =
                    item.read(|text| words::condition(Field::METADATA, text, resolver))?;
                Ok(Action::WriteMetadata { value: value as u64, mask: mask as u64 })
            }
            "goto_table" => item.read(|text| resolver.table(text)).map(Action::GotoTable),
            "unknown_action" => item.read(record).map(|bytes| Action::Unknown { bytes }),
            "unknown_instruction" => {
                item.read(record).map(|bytes| Action::UnknownInstruction { bytes })
            }
            "drop" => Err(ParseFlowError::bad("a list with other actions", item.name)),
            _ => match resolver.known_port(item.name) {
                Some(port) => item.bare(Action::Output(port)),
                None => Err(ParseFlowError::UnknownAction(excerpt(item.name))),
            },
        }
    }

    fn ct(&self, text: &str) -> Result<Ct> {
        let mut ct = Ct::new();
        let mut items = Items(text);
        while let Some(item) = items.next()? {
            match item.name {
                "commit" => ct.commit = item.bare(true)?,
                "force" => ct.force = item.bare(true)?,
                "table" => ct.table = Some(item.read(|text| self.resolver.table(text))?),
                "zone" => {
                    let from = words::subfield(item.value).map(CtZone::From);
                    ct.zone = item.read(|text| number(text).map(CtZone::Fixed).or(from))?;
                }
                "alg" => {
                    let named = ALGS.iter().find(|(name, _)| *name == item.value);
                    ct.alg = item.read(|text| named.map(|(_, port)| *port).or(number(text)))?;
                }
                "nat" => ct = ct.nat(nat(item.value)?),
                "exec" => ct = ct.exec(self.nested(item.value)?),
                _ => return Err(ParseFlowError::bad("ct", item.name)),
            }
        }
        Ok(ct)
    }
}

fn subfield(text: &str) -> Result<Subfield> {
    words::subfield(text).ok_or_else(|| unknown_field(text))
}

/// The two sides of `source->subfield`.
fn arrow(item: Item<'_>) -> Result<(&str, Subfield)> {
    let (source, dst) = item.read(|text| text.split_once("->"))?;
    Ok((source, subfield(dst)?))
}

/// One whole action or instruction, in hex.
fn record(text: &str) -> Option<Box<[u8]>> {
    let bytes = words::bytes(text)?;
    let whole = Reader(&bytes).record(2).ok()?.0.len() == bytes.len();
    whole.then(|| bytes.into())
}

fn output(text: &str, resolver: &Resolver<'_>) -> Option<Action> {
    if let Some(rest) = text.strip_prefix("port=") {
        let [port, max_len] = words::arguments(rest)[..] else { return None };
        let max_len = number(max_len.strip_prefix("max_len=")?)?;
        return Some(Action::OutputTruncated { port: resolver.port(port)?, max_len });
    }
    (resolver.known_port(text).map(Action::Output))
        .or_else(|| words::subfield(text).map(Action::OutputFrom))
        .or_else(|| resolver.port(text).map(Action::Output))
}

fn resubmit(text: &str, resolver: &Resolver<'_>) -> Option<Action> {
    let (port, table, is_original) = match words::arguments(text)[..] {
        [""] | ["", ""] => return None,
        [port] => (port, "", false),
        [port, table] => (port, table, false),
        [port, table, "ct"] => (port, table, true),
        _ => return None,
    };
    let port = if port.is_empty() { OfPort::IN_PORT } else { resolver.port(port)? };
    let table = if table.is_empty() { None } else { Some(resolver.table(table)?) };
    Some(if is_original {
        Action::ResubmitOriginal { port, table }
    } else {
        Action::Resubmit { port, table }
    })
}

fn fin_timeout(text: &str) -> Result<Action> {
    let (mut items, mut idle, mut hard) = (Items(text), 0, 0);
    while let Some(item) = items.next()? {
        match item.name {
            "idle_timeout" => idle = item.read(number)?,
            "hard_timeout" => hard = item.read(number)?,
            _ => return Err(ParseFlowError::bad("fin_timeout", item.name)),
        }
    }
    Ok(Action::FinTimeout { idle, hard })
}

fn controller(text: &str) -> Result<Controller> {
    let mut controller = Controller::new();
    if let Some(max_len) = number(text) {
        return Ok(controller.max_len(max_len));
    }
    let mut items = Items(text);
    while let Some(item) = items.next()? {
        match item.name {
            "max_len" => controller.max_len = item.read(number)?,
            "id" => controller.id = item.read(number)?,
            "reason" => controller.reason = item.read(|text| text.parse().ok())?,
            "userdata" => controller.userdata = item.read(words::bytes)?,
            "pause" => controller.pause = item.bare(true)?,
            "meter_id" => controller.meter = Some(MeterId(item.read(number)?)),
            _ => return Err(ParseFlowError::bad("controller", item.name)),
        }
    }
    Ok(controller)
}

fn nat(text: &str) -> Result<Nat> {
    let mut nat = Nat::default();
    let mut items = Items(text);
    while let Some(item) = items.next()? {
        match item.name {
            "src" | "dst" => {
                let source = item.name == "src";
                nat.side = Some(if source { NatSide::Source } else { NatSide::Destination });
                if !item.value.is_empty() {
                    item.read(|text| nat_range(text, &mut nat))?;
                }
            }
            "persistent" => nat.persistent = item.bare(true)?,
            "hash" => nat.hash = item.bare(true)?,
            "random" => nat.random = item.bare(true)?,
            _ => return Err(ParseFlowError::bad("nat", item.name)),
        }
    }
    Ok(nat)
}

/// `first[-last][:port[-port]]`, where IPv6 addresses need brackets if there are ports.
fn nat_range(text: &str, nat: &mut Nat) -> Option<()> {
    fn range<T>(text: &str, end: impl Fn(&str) -> Option<T>) -> Option<(T, T)> {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        Some((end(first)?, end(last)?))
    }
    let address = |text: &str| text.trim_matches(['[', ']']).parse::<IpAddr>().ok();
    nat.addresses = range(text, address);
    if nat.addresses.is_none() {
        let (addresses, ports) = text.rsplit_once(':')?;
        nat.addresses = Some(range(addresses, address)?);
        nat.ports = Some(range(ports, number)?);
    }
    // The switch takes the unspecified address to mean none.
    nat.addresses.take_if(|(_, last)| last.is_unspecified());
    Some(())
}

fn learn(text: &str, resolver: &Resolver<'_>) -> Result<Learn> {
    let mut learn = Learn::new(TableId(1), DEFAULT_PRIORITY);
    let mut items = Items(text);
    while let Some(item) = items.next()? {
        match item.name {
            "table" => learn.table = item.read(|text| resolver.table(text))?,
            "priority" => learn.priority = item.read(number)?,
            "cookie" => learn.cookie = Cookie(item.read(number)?),
            "idle_timeout" => learn.idle_timeout = item.read(number)?,
            "hard_timeout" => learn.hard_timeout = item.read(number)?,
            "fin_idle_timeout" => learn.fin_idle_timeout = item.read(number)?,
            "fin_hard_timeout" => learn.fin_hard_timeout = item.read(number)?,
            "send_flow_rem" => learn.send_flow_removed = item.bare(true)?,
            "delete_learned" => learn.delete_learned = item.bare(true)?,
            "limit" => learn.limit = item.read(number)?,
            "result_dst" => learn.result = Some(subfield(item.value)?),
            "output" => learn.specs.push(LearnSpec::Output(subfield(item.value)?)),
            "load" => {
                let (source, dst) = arrow(item)?;
                learn.specs.push(LearnSpec::Load(
                    dst,
                    item.read(|_| learn_source(dst, source, resolver))?,
                ));
            }
            name => {
                let dst = subfield(name)?;
                let source = if item.value.is_empty() { name } else { item.value };
                learn.specs.push(LearnSpec::Match(
                    dst,
                    item.read(|_| learn_source(dst, source, resolver))?,
                ));
            }
        }
    }
    Ok(learn)
}

fn learn_source(dst: Subfield, text: &str, resolver: &Resolver<'_>) -> Option<LearnSource> {
    let is_whole = dst == dst.field().whole();
    let styled = || is_whole.then(|| words::constant(dst.field(), text, resolver))?;
    let constant = || words::fitting(dst, text).or_else(styled).map(LearnSource::Constant);
    words::subfield(text).map(LearnSource::Packet).or_else(constant)
}
